"""Find the subjects who are enrolled twice, on local threads or on a Dask cluster. Start at `dedupe`."""
