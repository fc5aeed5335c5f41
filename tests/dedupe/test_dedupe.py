import json
import math
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, contextmanager

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

import veildex
from support import external, near, random_templates, unpack
from veildex_tools.cli import output
from veildex_tools.dedupe import dedupe as module
from veildex_tools.dedupe import tasks

join = veildex.Templates.concatenate


def reference(left, right, threshold, hub_subjects=20, max_pairs=None):
    """Pairs and hubs, plainly. A side is (name, subjects, templates, enrolments)."""
    nearest, matched, matches = {}, defaultdict(set), []
    symbols = unpack(right[2])
    for a, row in enumerate(unpack(left[2])):
        distances = (symbols != row).sum(axis=1)
        for b in np.flatnonzero(distances <= threshold):
            pair = (left[0], left[1][a]), (right[0], right[1][b])
            if left is not right or pair[0] < pair[1]:
                nearest[pair] = min(distances[b], nearest.get(pair, threshold))
                ends = (*pair[0], left[3][a]), (*pair[1], right[3][b])
                matched[ends[0]].add(pair[1])
                matched[ends[1]].add(pair[0])
                matches.append((pair, ends))
    hubs = {end: len(others) for end, others in matched.items() if len(others) > hub_subjects}
    listed = sorted(nearest, key=lambda pair: (nearest[pair], pair))[:max_pairs]
    links = {pair for pair, ends in matches if not any(end in hubs for end in ends)} & set(listed)
    nodes = {node: index for index, node in enumerate({node for pair in listed for node in pair})}

    def components_of(edges):
        graph = np.zeros((len(nodes), len(nodes)))
        for a, b in edges:
            graph[nodes[a], nodes[b]] = 1
        return connected_components(graph)[1]

    loose = components_of(listed)
    for component, size in Counter(loose).items():
        inside = {pair for pair in listed if loose[nodes[pair[0]]] == component}
        if len(inside) > math.comb(size, 2) / 2:
            links |= inside
    components, numbers, pairs = components_of(links), {}, []
    for a, b in listed:
        group = numbers.setdefault(components[nodes[a]], len(numbers) + 1) if (a, b) in links else None
        pairs.append((a[1], b[1], nearest[a, b], group))
    return pairs, hubs


def printed_hubs(result):
    records = (list(json.loads(line).values()) for line in result.stdout.splitlines())
    return {tuple(record[:3]): record[3] for record in records}


def enrol(client, name, subjects, templates, threshold=None):
    gallery = client.create_gallery(name, templates.format, threshold=threshold)
    return name, subjects, templates, list(gallery.enrol(subjects, templates))


def crowd(random, format, threshold):
    """Mates on both sides of the threshold, chains, a subject with many templates, and a hub of 150."""
    people = random_templates(random, 900, format)
    mates = near(random, people[:60], threshold)
    parts = [people, mates, near(random, mates[:20], threshold), near(random, people[60:90], threshold + 1)]
    parts += [near(random, people[[90] * 150], threshold), near(random, people[[91] * 90], threshold // 3)]
    templates = join(parts)
    subjects = [f"é{random.integers(1500)}" for _ in range(len(templates) - 89)] + ["many"] * 89
    order = random.permutation(len(subjects))
    return [subjects[row] for row in order], templates[order]


@pytest.mark.parametrize(
    ("bits", "symbol_bits", "threshold", "chunk_rows"),
    [(256, 1, 50, 32768), (256, 1, 50, 64), (203, 1, 40, 300), (2048, 1, 500, 700), (300, 3, 30, 500)],
)
def test_pairs_groups_and_hubs_equal_brute_force(
    grpc_client, dedupe, random, bits, symbol_bits, threshold, chunk_rows
):
    side = enrol(grpc_client, "g", *crowd(random, external(bits, symbol_bits), threshold), threshold)
    result = dedupe("g", "--chunk-rows", chunk_rows, "--json")
    pairs, hubs = reference(side, side, threshold)
    assert max(hubs.values()) > 100
    assert (result.pairs, printed_hubs(result)) == (pairs, hubs)
    assert dedupe.files() == ["pairs.csv"]
    assert dedupe.out.stat().st_mode & 0o777 == 0o600


def test_a_task_finds_each_pair_of_templates_once(random):
    words = random.integers(1 << 63, size=(700, 2), dtype=np.uint64)
    starts = np.array([0, *np.unique(random.integers(1, 500, 300)), 700])
    owners = np.arange(len(starts) - 1).repeat(np.diff(starts))
    packed = tasks.compare(tasks.Chunk(words, starts), None, module.Criteria(128, 1, 128, 1.0))
    found = np.frombuffer(packed, tasks.MATCH)[["a", "b"]].tolist()
    assert sorted(found) == list(map(tuple, np.argwhere(owners[:, None] < owners).tolist()))


def test_one_face_under_thirty_ids_is_a_group_and_a_bad_capture_is_not(grpc_client, dedupe, random):
    face, blur = random_templates(random, 2, external())
    templates = join([near(random, face[[0] * 30], 26), blur, near(random, blur[[0] * 30], 50)])
    subjects = [*(f"alias{row}" for row in range(30)), "blur", *(f"other{row}" for row in range(30))]
    enrol(grpc_client, "g", subjects, templates, 50)
    result = dedupe("g", "--json")
    groups = {(a.rstrip("0123456789"), group) for a, _, _, group in result.pairs}
    assert groups == {("alias", 1), ("blur", None)}
    assert "in 1 group," in result.stderr
    assert {subject for _, subject, _ in printed_hubs(result)} == set(subjects[:31])


@pytest.mark.parametrize("option", [("--cosine-similarity", 0.55), ("--cosine-distance", 0.45)])
def test_a_cosine_sets_the_threshold(grpc_client, dedupe, random, tmp_path, option):
    key, key_file = veildex.Key.generate(), tmp_path / "gallery.key"
    key.save(key_file)
    people = random.standard_normal((200, 256))
    again = people[:30] + 0.8 * random.standard_normal((30, 256))  # a cosine of about 0.78
    templates = veildex.Protector(key, dimension=256).protect(np.concatenate((people, again)))
    side = enrol(grpc_client, "g", [f"s{row}" for row in range(230)], templates, 100)
    assert "--key FILE" in dedupe("g", *option).stderr
    assert "give one of" in dedupe("g", *option, "--threshold", 5, "--key", key_file).stderr
    result, threshold = dedupe("g", *option, "--key", key_file), int(2048 * math.acos(0.55) / math.pi)
    assert f"30 pairs within distance {threshold}," in result.stderr
    assert result.pairs == reference(side, side, threshold)[0]


def test_planted_faces_equal_brute_force(face_gallery, faces, dedupe):
    assert [pair[:3] for pair in dedupe("faces").pairs] == faces.pairs


def test_between_two_galleries(grpc_client, dedupe, random):
    subjects, templates = crowd(random, external(), 50)
    left = enrol(grpc_client, "left", subjects[:700], templates[:700], 50)
    right = enrol(grpc_client, "right", subjects[600:], templates[600:])
    result = dedupe("left", "--against", "right", "--chunk-rows", 256, "--hub-subjects", 5, "--json")
    assert (result.pairs, printed_hubs(result)) == reference(left, right, 50, hub_subjects=5)
    assert any(a == b for a, b, *_ in result.pairs)


def test_max_pairs_keeps_the_nearest_even_under_a_loose_threshold(grpc_client, dedupe, random):
    side = enrol(grpc_client, "g", *crowd(random, external(), 50), 50)
    pairs = reference(side, side, 50, max_pairs=40)[0]
    assert dedupe("g", "--max-pairs", 40).pairs == pairs
    loose = dedupe("g", "--max-pairs", 40, "--threshold", 256, "--overwrite")
    assert [pair[:3] for pair in loose.pairs] == [pair[:3] for pair in pairs]


def test_recall_keeps_its_promise_at_the_threshold(grpc_client, dedupe, random):
    people = random_templates(random, 3000, external(512))
    subjects = [f"{kind}{row}" for kind in "ab" for row in range(3000)]
    enrol(grpc_client, "g", subjects, join([people, near(random, people, 110)]), 110)
    pairs = dedupe("g", "--recall", 0.9, "--chunk-rows", 2048).pairs
    assert 0.89 * 3000 < len(pairs) < 3000
    assert all((a[1:], apart) == (b[1:], 110) for a, b, apart, _ in pairs)


@pytest.mark.parametrize("count", [0, 1])
def test_a_gallery_with_no_pairs(grpc_client, dedupe, random, count):
    gallery = grpc_client.create_gallery("g", external(), threshold=256)
    if count:
        gallery.enrol(["only"] * 70, random_templates(random, 70, external()))
    assert dedupe("g").pairs == []


def test_ids_stay_text_in_a_spreadsheet(grpc_client, dedupe, random):
    enrol(grpc_client, "g", ["=1+1", 'a,"b'], random_templates(random, 1, external())[[0, 0]], 0)
    assert dedupe("g").pairs == [("'=1+1", 'a,"b', 0, 1)]


def interrupted(dedupe, monkeypatch, after, *arguments):
    @contextmanager
    def progress(title, total, unit):
        steps = iter(range(1, total + 1))

        def advance(_):
            if unit == "tasks" and next(steps) == (after or total):
                raise KeyboardInterrupt

        yield advance

    with monkeypatch.context() as patch:
        patch.setattr(output, "progress", progress)
        assert dedupe(*arguments).exit_code


def counting_tasks(monkeypatch):
    ran = []
    monkeypatch.setattr(module, "compare", lambda *inputs: ran.append(1) or tasks.compare(*inputs))
    return ran


def test_resumes_and_leaves_nothing_personal_meanwhile(grpc_client, dedupe, random, monkeypatch):
    people = random_templates(random, 500, external())
    subjects = [f"person-{row}" for row in range(1000)]
    side = enrol(grpc_client, "g", subjects, join([people, near(random, people, 30)]), 50)
    interrupted(dedupe, monkeypatch, 20, "g", "--chunk-rows", 100)
    assert dedupe.files() == ["pairs.csv.resume"]
    kept = dedupe.out.with_name("pairs.csv.resume")
    assert kept.stat().st_mode & 0o777 == 0o600
    assert not any(secret in kept.read_bytes() for secret in [b"person-", *map(bytes, people.bits)])

    ran = counting_tasks(monkeypatch)
    assert dedupe("g", "--chunk-rows", 100).pairs == reference(side, side, 50)[0]
    assert len(ran) == 55 - 20
    assert dedupe.files() == ["pairs.csv"]


@pytest.mark.parametrize(("threshold", "redone"), [(50, 10), (29, 55)])
def test_resuming_redoes_just_what_changed(grpc_client, dedupe, random, monkeypatch, threshold, redone):
    people = random_templates(random, 500, external())
    side = enrol(
        grpc_client, "g", [f"s{row}" for row in range(1000)], join([people, near(random, people, 30)])
    )
    interrupted(dedupe, monkeypatch, None, "g", "--chunk-rows", 100, "--threshold", 50)
    grpc_client.gallery("g").delete("s0")
    ran, side = counting_tasks(monkeypatch), ("g", *(column[1:] for column in side[1:]))
    result = dedupe("g", "--chunk-rows", 100, "--threshold", threshold)
    assert (result.pairs, len(ran)) == (reference(side, side, threshold)[0], redone)


def test_refusals_come_before_any_work(grpc_client, dedupe, random, monkeypatch):
    enrol(grpc_client, "g", [f"s{row}" for row in range(600)], random_templates(random, 600, external()), 50)
    grpc_client.create_gallery("other", external(name="other"))
    grpc_client.create_gallery("renewing", external(), threshold=50).begin_renewal(external(512), threshold=9)
    secret = veildex.Protector(veildex.Key.generate(), dimension=64, per_subject=True)
    grpc_client.create_gallery("secret", secret.format, threshold=50)
    ran = counting_tasks(monkeypatch)
    for arguments, message in [
        ("g --against other", "expected model 'test', received 'other'"),
        ("g --against g", "leave out --against"),
        ("g --against renewing", "'renewing' is in renewal"),
        ("secret", "a secret for each subject"),
        ("other", "has no threshold"),
        ("absent", "no gallery 'absent'"),
        ("g --threshold 257", "from 0 to 256"),
        ("g --recall nan", "recall must be"),
        ("g --threshold 140", "a sample foretells about 1"),
        ("g --threshold 140 --max-pairs 90000", "a sample foretells"),
        ("g --threshold 110 --allow-matches 500", "the limit is 500"),
        ("g --threads 1 --scheduler 127.0.0.1:1", "--threads is for local work"),
    ]:
        result = dedupe(*arguments.split())
        assert result.exit_code and message in result.stderr, arguments
        assert dedupe.files() == ran == []


def test_other_files_are_left_alone(grpc_client, dedupe):
    grpc_client.create_gallery("g", external(), threshold=50)
    dedupe.out.write_text("mine")
    assert "give --overwrite" in dedupe("g").stderr
    resume = dedupe.out.with_name("pairs.csv.resume")
    with closing(sqlite3.connect(resume)) as other_run:
        other_run.execute("BEGIN EXCLUSIVE")
        assert "no other run" in dedupe("g", "--overwrite").stderr
    resume.write_text("not a resume file" * 20)
    assert "delete it to start afresh" in dedupe("g", "--overwrite").stderr
    assert (dedupe.out.read_text(), resume.read_text()) == ("mine", "not a resume file" * 20)
    dedupe.out = dedupe.out / "absent" / "pairs.csv"
    assert "cannot keep working files" in dedupe("g").stderr


@pytest.mark.parametrize("chunks", [(), ("--chunk-rows", 20_000)])
def test_rounds_keep_the_promise_for_pairs_far_apart(large_gallery, dedupe, chunks):
    result = dedupe("large", "--recall", 0.9, *chunks)
    assert "within buckets" in result.stderr
    assert 0.9 * 3000 <= len(result.pairs) < 0.96 * 3000
    assert all((a[1:], apart) == (b[1:], 110) for a, b, apart, _ in result.pairs)


def test_all_pairs_are_compared_where_rounds_do_not_pay(large_gallery, grpc_client, dedupe, random):
    exact = dedupe("large")
    assert len(exact.pairs) == 3000
    enrol(grpc_client, "few", ["x", "y"], random_templates(random, 2, external(512)), 110)
    few = dedupe("few", "--against", "large", "--recall", 0.9, "--overwrite")
    assert few.pairs == []
    assert "within buckets" not in exact.stderr + few.stderr


@pytest.mark.parametrize("against", [False, True])
def test_enough_rounds_equal_brute_force(grpc_client, dedupe, random, monkeypatch, against):
    monkeypatch.setattr(module, "plan_rounds", lambda *_, **__: module.Rounds(50, 4, 128, 36))
    subjects, templates = crowd(random, external(), 50)
    left = enrol(grpc_client, "left", subjects[:900], templates[:900], 50)
    right = enrol(grpc_client, "right", subjects[600:], templates[600:]) if against else left
    result = dedupe("left", "--recall", 0.9, "--chunk-rows", 500, "--json", *["--against", "right"] * against)
    assert (result.pairs, printed_hubs(result)) == reference(left, right, 50)


def test_rounds_resume(large_gallery, dedupe, monkeypatch):
    arguments, ran = ("large", "--recall", 0.99, "--overwrite"), counting_tasks(monkeypatch)
    whole, task_count = dedupe(*arguments).pairs, len(ran)
    interrupted(dedupe, monkeypatch, 2, *arguments)
    ran.clear()
    assert dedupe(*arguments).pairs == whole
    assert len(ran) == task_count - 2 > 0

    interrupted(dedupe, monkeypatch, 2, *arguments)
    large_gallery.delete("a0")  # Every later row moves, so no finished round is of use.
    changed = dedupe(*arguments)
    assert "Resumed" not in changed.stderr
    assert len(changed.pairs) > 2950 and all(a[1:] == b[1:] for a, b, *_ in changed.pairs)


def test_a_resume_file_of_the_first_release_is_used(grpc_client, dedupe, monkeypatch):
    bits = np.zeros((2, 32), np.uint8)
    bits[1, 0] = 7
    enrol(grpc_client, "g", ["a", "b"], veildex.Templates(bits, external()), 50)
    with closing(sqlite3.connect(f"{dedupe.out}.resume")) as database:
        database.executescript("""
            CREATE TABLE cuts (layout TEXT, enrolment INTEGER, UNIQUE (layout, enrolment));
            INSERT INTO "cuts" VALUES('g in chunks of 32768',1);
            CREATE TABLE tasks (digest BLOB PRIMARY KEY, matches BLOB);
            INSERT INTO "tasks" VALUES(
                X'4F1E0C285EF28CFD8AEA02C98137FFE83B4149E1757BA795D19129DC04BD8B93',X'00000000010000000300');
        """)
    ran = counting_tasks(monkeypatch)
    assert (dedupe("g", "--recall", 0.9).pairs, ran) == ([("a", "b", 3, 1)], [])


def test_marked_pairs_are_left_out(grpc_client, dedupe, random):
    gallery = grpc_client.create_gallery("g", external(), threshold=30)
    gallery.enrol(list("abc"), near(random, random_templates(random, 1, external())[[0, 0, 0]], 5))
    gallery.adjudicate(different=[("c", "a"), ("b", "applicant")])
    assert sorted(pair[:2] for pair in dedupe("g").pairs) == [("a", "b"), ("b", "c")]


@pytest.mark.parametrize("options", [[], ["--chunk-rows", 64], ["--against", "other"]])
def test_since_gives_just_the_pairs_that_have_a_later_template(grpc_client, dedupe, random, options):
    people = random_templates(random, 150, external())
    galleries = [grpc_client.create_gallery(name, external(), threshold=30) for name in ("g", "other")]
    stored = {"g": [], "other": []}

    def enrol(count, prefixes):
        for gallery in galleries:
            rows = near(random, people[random.integers(150, size=count)], 8)
            subjects = [f"{random.choice(prefixes)}{number}" for number in random.permutation(300)[:count]]
            stored[gallery.name] += zip(subjects, unpack(rows), gallery.enrol(subjects, rows), strict=True)

    enrol(300, ["old"])
    since = int(dedupe("g", *options).stderr.split("--since ")[1].split(".")[0])
    enrol(100, ["old", "new"])
    is_one, nearest = "other" not in options, {}
    for a, first, first_id in stored["g"]:
        for b, second, second_id in stored["g" if is_one else "other"]:
            if max(first_id, second_id) > since and (a < b or not is_one):
                nearest[a, b] = min(int((first != second).sum()), nearest.get((a, b), 256))
    later = dedupe("g", *options, "--since", since, "--overwrite")
    assert {pair[:3] for pair in later.pairs} == {(*pair, far) for pair, far in nearest.items() if far <= 30}
    since = later.stderr.split("--since ")[1].split(".")[0]
    assert dedupe("g", *options, "--since", since, "--overwrite").pairs == []


def test_since_does_no_work_on_two_old_templates(large_gallery, dedupe, monkeypatch):
    pairs, compare = [], tasks.compare

    def counting(a, b, *rest):
        pairs.append(len(a.words) * len((b or a).words))
        return compare(a, b, *rest)

    monkeypatch.setattr(module, "compare", counting)
    found = dedupe("large", "--since", large_gallery.subject("b2899").enrolments[0]).pairs
    assert sorted(pair[1] for pair in found) == [f"b{row}" for row in range(2900, 3000)]
    assert sum(pairs) == 100 * 40_000
