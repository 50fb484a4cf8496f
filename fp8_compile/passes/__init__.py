"""One pass a file. Each is `run(graph, plan)`; `pipeline.py` puts them in order."""
