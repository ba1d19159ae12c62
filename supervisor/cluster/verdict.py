"""One verdict for the whole job, from every node's evidence."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ..core.diagnosis import blame
from ..core.diagnosis.advice import advise
from ..core.records.outcome import Cause, Culprit, Verdict, Victim
from ..core.records.placement import Placement
from .messages import Board, Report


def verdict_of(board: Board, reports: Sequence[Report], clock_offsets: Mapping[str, float], timeout: float) -> Verdict:
    """`reports` are those of the round's nodes that took part in it.

    No node's idea of the time of day is used. Adding its offset to a node's monotonic time gives
    the leader's, to within the delay of its fastest message.
    """
    evidence_by_node = {each.node.id: each.node_evidence for each in reports if each.node_evidence}
    evidence = [
        item.shifted(clock_offsets[node]) for node in evidence_by_node for item in evidence_by_node[node].evidence
    ]
    noticed = []
    for report in reports:
        failure, node = report.position.failure, report.node.id
        if failure and failure.suspect and node in evidence_by_node:
            suspect = Placement(board.sites, board.index_of(node) or 0).in_job(failure.suspect)
            if evidence:
                noticed.append((not failure.explained, failure.at + clock_offsets[node], suspect, failure, node))

    node_fault = _node_fault(board, reports, timeout)
    if noticed:
        _, _, suspect, failure, node = min(noticed, key=lambda each: each[:2])
        host = board.sites[board.index_of(node) or 0].host
        verdict = blame.judge(evidence, suspect, host, failure.timed_out, evidence_by_node[node].still_for)
        # A lost node makes the others hang, start late or lose connections, so those are blamed on it.
        stands_alone = failure.explained and not failure.timed_out and evidence_by_node[node].still_for is None
        if node_fault is None or stands_alone:
            advice = advise(verdict.culprit, any(each.forked_with_grpc for each in evidence_by_node.values()))
            lost_port = any(each.lost_port for each in evidence_by_node.values())
            differed = any(each.warm_start_differed for each in evidence_by_node.values())
            return Verdict(replace(verdict.culprit, advice=advice), verdict.victims, lost_port, differed)
    unknown = Culprit(cause=Cause.UNKNOWN, message="a node reported a failure, but gave no evidence of it")
    return Verdict(node_fault or unknown, tuple(Victim(item.unit.role, item.rank) for item in evidence if item.is_rank))


def _node_fault(board: Board, reports: Sequence[Report], timeout: float) -> Culprit | None:
    if lost := [index for index, site in enumerate(board.sites) if site.id in board.lost]:
        host, more = board.sites[lost[0]].host, f" (and {len(lost) - 1} more)" * (len(lost) > 1)
        message = f"node {lost[0]} ({host}){more} is lost: it was killed, or was silent for {timeout:g} s"
        return Culprit(node=lost[0], host=host, cause=Cause.NODE_LOST, message=message)
    for report in reports:
        if node_fault := report.position.node_fault:
            node = board.index_of(report.node.id) or 0
            return replace(node_fault, node=node, message=f"node {node} ({report.node.host}): {node_fault.message}")
    return None


def too_few_nodes(board: Board, chosen: Sequence[Report], fewest: int, timeout: float, own_host: str) -> Culprit:
    hosts = [each.node.host for each in chosen]
    here = ", ".join(hosts[:8]) + ", ..." * (len(hosts) > 8)
    message = f"the job needs {fewest} nodes, and after {timeout:g} s it has {len(hosts)}: {here}"
    if board.decision and board.decision.verdict.culprit.cause is Cause.NODE_LOST:
        lost = board.decision.verdict.culprit
        return Culprit(node=lost.node, host=lost.host, cause=lost.cause, message=f"{lost.message}; {message}")
    return Culprit(host=own_host, cause=Cause.NOT_READY, message=message)
