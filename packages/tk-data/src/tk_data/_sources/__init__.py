"""Where a loader gets its batches. A source returns each batch with the position after it."""
