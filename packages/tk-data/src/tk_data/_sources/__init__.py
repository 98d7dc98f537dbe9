"""The source of batches for map-style datasets. That for a `Stream` has the same methods.

The loader keeps the position, and a source keeps none. It returns each batch with the position
after it, which the loader adopts when it delivers that batch. So reading ahead is safe.
"""
