"""A year of a company with three sites, on a real server, by nothing but commands."""

import json
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from reliability.test_erasure import found
from support import Server, faces_like

SITES = ("leeds", "lyon", "porto")
ROSTER = "--group-column site --attribute-column desk --expires-column until -y --json"


class Company:
    """What is true, kept in plain dictionaries."""

    def __init__(self, run, random):
        self.run, self.random, self.key = run, random, "a.key"
        self.faces, self.sites, self.photographed = {}, {}, {}

    def hire(self):
        id = f"staff-{len(self.faces):04}"
        self.faces[id], self.sites[id] = faces_like(self.random, 1)[0], self.random.choice(SITES)
        self.photographed[id] = self.capture(id)
        return id

    def capture(self, id):
        return self.faces[id] + 0.3 * faces_like(self.random, 1)[0]

    def sync(self, *others):
        """Only today's photographs are in the file: no embedding is kept."""
        lines = ["subject,site,desk,until,embedding"]
        for id, site in self.sites.items():
            values = self.photographed.pop(id, None)
            lines.append(f'{id},{site},desk-of-{id},,"{"" if values is None else values.tolist()}"')
        Path("roster.csv").write_text("\n".join([*lines, *others]))
        records = self.run(f"sync staff roster.csv --key {self.key} {ROSTER}").records
        return {(each["change"], each["subject"]) for each in records}

    def admitted(self, site, ids):
        np.save("door.npy", [self.capture(id) for id in ids])
        line = f"identify staff door.npy --key {self.key} --token-file {site}.token --json"
        return [each["match"] for each in self.run(line).records]

    def assert_doors(self):
        for site in SITES:
            expected = [id if self.sites.get(id) == site else None for id in self.faces]
            assert self.admitted(site, self.faces) == expected

    def months(self, count):
        for _ in range(count):
            leaver, mover, aged = self.random.choice(sorted(self.sites)[1:], 3, replace=False)
            del self.sites[leaver]
            self.sites[mover] = SITES[SITES.index(self.sites[mover]) - 1]
            self.photographed[aged] = self.capture(aged)
            changes = {("added", self.hire()), ("removed", leaver), ("updated", mover), ("replaced", aged)}
            assert self.sync() == changes
            assert self.sync() == set()
        self.assert_doors()


def test_a_year(run, random, monkeypatch):
    def use(server):
        monkeypatch.setenv("VEILDEX_SERVER", server.address)
        monkeypatch.setenv("VEILDEX_TOKEN", server.token)

    monkeypatch.delenv("VEILDEX_DATA")
    company = Company(run, random)
    with Server("data") as server:
        use(server)
        run("create staff --key a.key --dimension 64 --cosine-similarity 0.8")
        for site in SITES:
            Path(f"{site}.token").write_text(
                run(f"token create {site} --role identify --group {site}").stdout
            )
        Path("backup.token").write_text(run("token create nightly --role backup").stdout)
        hired = {("added", company.hire()) for _ in range(60)}
        assert company.sync() == hired
        company.months(4)

        # A visitor.
        company.faces["guest-91d2"] = faces_like(random, 1)[0]
        np.savez("guest.npz", embeddings=[company.capture("guest-91d2")], subjects=["guest-91d2"])
        run(f"enrol staff guest.npz --key a.key --group lyon --expires {datetime.now().year + 1}-01-31")
        assert company.admitted("lyon", ["guest-91d2"]) == ["guest-91d2"]
        end = datetime.now() + timedelta(seconds=0.5)
        run(f"subject update staff guest-91d2 --expires {end.isoformat()}")
        time.sleep(max(end.timestamp() - time.time(), 0))
        company.months(2)

        # The key leaks, and there are no embeddings.
        run("renew staff --key a.key --new-key b.key --from-templates -y")
        assert "wrong key" in run("identify staff probes.npy --key a.key", 1).stderr
        assert run("info staff --json").records[0]["renewals_from_templates"] == 1
        company.key = "b.key"
        company.months(4)
        run("backup october.backup --token-file backup.token")
        in_october = dict(company.sites)

        # A leaver asks what is held, and then for it to be erased.
        leaver, site = "staff-0000", company.sites.pop("staff-0000")
        record = json.loads(run(f"subject export staff {leaver}").stdout)
        assert (record["groups"], record["attributes"]) == ([site], {"desk": f"desk-of-{leaver}"})
        assert record["enrolments"][0]["enrolled_at"] and len(record["earlier_enrolments"]) == 1
        assert [(each["method"], each["token"]) for each in record["history"]] == [
            ("Sync", "admin"),
            *[("IdentifyStream", site)] * 2,
            ("Enrol", "admin"),
            ("IdentifyStream", site),
        ]
        assert company.sync() == {("removed", leaver)}
        run("purge")
        traces = {id: [id.encode()] for id in company.faces}
        assert found(Path("data"), traces) == set(company.sites)
        company.months(2)

    # The disk is lost, but for the audit log and the tokens.
    restored = run("restore october.backup --data restored --audit-folder data --json").records
    deleted = {each["subject"] for each in restored if "deleted" in each["outcome"]}
    assert deleted == in_october.keys() - company.sites.keys() and leaver in deleted
    assert found(Path("restored"), traces) == in_october.keys() - deleted
    Path("restored/tokens.json").write_bytes(Path("data/tokens.json").read_bytes())
    Path("restored/admin.token").write_text(server.token)
    with Server("restored") as server:
        use(server)
        lost = {id for change, id in company.sync() if change == "missing"}
        assert lost == company.sites.keys() - in_october.keys()
        company.photographed = {id: company.capture(id) for id in lost}
        assert company.sync() == {("added", id) for id in lost}
        company.assert_doors()
        run("check")
