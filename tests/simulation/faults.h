/* What happens to a simulated job: servers join, drain and are lost, the scheduler is restarted,
 * nodes pause, and connections break. */
#ifndef PSLITE_TESTS_SIMULATION_FAULTS_H
#define PSLITE_TESTS_SIMULATION_FAULTS_H

/* Returns when the job is balanced and fully replicated again, or has lost shards. */
void faults_run(void);

#endif
