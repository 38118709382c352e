# The program that the fault suite drives. pytest runs the suite itself.
pslite_test_program(fault_node node/main.c node/report.c node/serving.c node/traffic.c node/group.c
                    node/communicator.c ../support/pattern.c)
