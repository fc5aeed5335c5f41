from veildex_tools.bench import dedupe


def test_the_benchmark_times_runs_that_find_the_same_pairs():
    pairs = {each["name"]: each["pairs"] for each in dedupe.run(2000)}
    assert pairs["faiss range_search"] == pairs["exact"] == pairs["exact on dask"] == pairs["few pairs"] == 20
    assert pairs["many pairs"] > 2000


def test_the_growth_benchmark_plants_pairs_at_its_threshold():
    measured = dedupe.growth(2000, recall=1)
    assert measured["pairs"] == measured["planted"] == 20
