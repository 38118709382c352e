pslite_unit_test(ledger)
pslite_unit_test(protocol)
