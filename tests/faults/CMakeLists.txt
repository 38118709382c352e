# The programs that the fault suite drives. pytest runs the suite itself.
set(shared node/orders.c node/report.c ../support/pattern.c)
pslite_test_program(fault_node node/main.c node/serving.c node/traffic.c node/group.c
                    node/communicator.c ${shared})
pslite_test_program(counting_worker counting/main.c counting/counters.c counting/rounds.c
                    counting/stream.c ${shared})
