"""A handler with the three shard operations, for the tests of snapshots."""

import numpy as np


class LatestValues:
    """Keeps the latest push of each key."""

    declaration = "latest values"

    def __init__(self):
        self.values = {}

    def serve(self, node, app=0, **options):
        node.serve(self.handle, app, shards=self, **options)
        return self

    def handle(self, request):
        if request.is_push:
            each = np.full(request.keys.size, request.values.size // request.keys.size)
            lengths = each if request.lengths is None else request.lengths
            self.import_shards(request.keys, request.values, lengths)
            request.reply()
        else:
            found = [self.values[key] for key in request.keys.tolist()]
            request.reply(np.concatenate(found), lengths=[value.size for value in found])

    def export_shards(self, shards):
        return list(self.values.items())

    def import_shards(self, keys, values, lengths):
        ends = np.cumsum(lengths, dtype=np.int64)
        self.values.update(zip(keys.tolist(), np.split(values, ends[:-1]), strict=True))

    def drop_shards(self, shards):
        self.values = {key: value for key, value in self.values.items() if key not in shards}
