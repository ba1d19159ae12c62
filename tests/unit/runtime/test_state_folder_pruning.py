"""Which steps in `--state-dir` a later one replaces."""

import asyncio

from rankwarden.inside.state.slot_format import Key
from rankwarden.runtime.state.disk import Disk
from rankwarden.runtime.state.pool import Pool


def test_the_parts_that_leaving_nodes_write_do_not_replace_the_last_whole_step(tmp_path):
    disk, keys = Disk(tmp_path, Pool()), [Key(origin, 100 * origin, 1) for origin in range(1, 5)]

    def write(key, ranks, resumed):
        disk.folder.path_of(key).mkdir(exist_ok=True)
        for rank in ranks:
            disk.folder.file_of(key, rank, 2).touch()
        asyncio.run(disk.remove_older([key], resumed))
        return sorted(each.key.step for each in disk.folder.holdings())

    assert write(keys[0], [0, 1], None) == [100]
    assert write(keys[1], [1], keys[0]) == [100, 200]
    assert write(keys[2], [0], keys[1]) == [100, 200, 300]
    assert write(keys[3], [1], keys[2]) == [100, 300, 400]
    assert write(keys[3], [0], keys[2]) == [400]
