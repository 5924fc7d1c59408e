/* `pskv-scheduler master-port`: how a task's launcher learns the port that task 0 has chosen for
 * torch.distributed. It has the variables of the task's worker. */
#pragma once

/* Waits for the job's scheduler as a worker would, and prints its --master-port as an event.
 * Returns the exit status. */
int pskv_port_command(void);
