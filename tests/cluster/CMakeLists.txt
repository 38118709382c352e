pslite_unit_test(cluster)
pslite_unit_test(shard_map)
