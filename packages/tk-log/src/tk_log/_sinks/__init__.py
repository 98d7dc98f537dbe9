"""Where rows go besides metrics.jsonl."""
