"""A store that behaves as etcd does: it outlives any node, and the member that joined first leads."""


class Store:
    def __init__(self, timeout):
        self.timeout, self.board = timeout, None
        #: By id, in the order of joining.
        self.members, self.heard_at = {}, {}

    @property
    def leader_id(self):
        return next(iter(self.members), None)

    def join(self, machines, now):
        had_leader = bool(self.members)
        for machine in machines:
            self.members[machine.id], self.heard_at[machine.id] = machine, now
            if self.board:
                machine.inbox.append(("board", self.board))
        if not had_leader:
            self._elect()

    def renew(self, node_id, now):
        if node_id in self.members:
            self.heard_at[node_id] = now
        return node_id in self.members

    def expire(self, now):
        """Give up each member one timeout after last hearing from it."""
        for node_id in [each for each in self.members if now >= self.heard_at[each] + self.timeout]:
            self.remove(node_id)

    def remove(self, node_id):
        was_leader = node_id == self.leader_id
        self.members.pop(node_id).was_given_up = True
        if was_leader:
            self._elect()
        else:
            self._tell(self.leader_id, "gone", node_id)

    def mail_leader(self, text):
        self._tell(self.leader_id, "mail", text)

    def publish(self, node_id, text):
        if node_id == self.leader_id:
            self.board = text
            for member in self.members:
                self._tell(member, "board", text)

    def _elect(self):
        self._tell(self.leader_id, "lead", self.board, list(self.members))

    def _tell(self, node_id, *news):
        # A node that has taken a new id has closed the old id's connection.
        if (machine := self.members.get(node_id)) and machine.id == node_id:
            machine.inbox.append(news)
