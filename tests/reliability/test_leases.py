"""A file that was retired stays readable for those who might see it, and no longer."""

from functools import partial
from types import SimpleNamespace

from veildex_server.storage.leases import Leases


def test_a_file_is_given_up_when_every_earlier_reader_is_done():
    leases, released, readers = Leases(), [], []
    for name in ("first", "second", "third"):
        readers.append(leases.take())
        leases.retire([SimpleNamespace(release=lambda name=name: released.append(name))])
    leases.give_back(readers[1])
    assert released == [] and not leases.wait_for_readers(0)
    leases.give_back(readers[0])
    assert released == ["first", "second"] and not leases.wait_for_readers(0)
    leases.give_back(readers[2])
    assert released == ["first", "second", "third"] and leases.wait_for_readers(0)


def test_a_purge_goes_on_waiting_until_the_last_reader_is_done():
    """The readers finish while it waits, which here takes no second thread."""

    def wait_while_finishing(finishing):
        leases, readers = Leases(), []
        for _ in range(2):
            readers.append(leases.take())
            leases.retire([])

        def wait(event, timeout_s):
            for reader in readers[:finishing]:
                leases.give_back(reader)
            return event.is_set()

        for reader in readers:
            reader.drained.wait = partial(wait, reader.drained)
        return leases.wait_for_readers(60)

    assert [wait_while_finishing(count) for count in (1, 2)] == [False, True]
