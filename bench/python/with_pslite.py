"""Times pushes from pslite's own buffers to a summing server that assigns them in pieces."""

import numpy as np
import writes

import pslite


def main() -> None:
    options = writes.read_options()
    with pslite.start() as node:
        if node.is_server:
            node.aggregate(rule="assign", apply_in_pieces=True)
        if node.is_worker:
            worker = node.worker()
            keys = np.arange(options.values, dtype=np.uint64)
            batch = node.empty((options.values, options.size // 4))
            writes.measure(
                options,
                batch,
                lambda: worker.push(keys, batch).wait(),
                lambda: worker.pull(keys, options.new_batch()).wait(),
            )


if __name__ == "__main__":
    main()
