// SPDX-License-Identifier: GPL-2.0
/* measure PROGRAM [ARGUMENT]...: run PROGRAM with metering, and print its time and counts. */
#include <err.h>
#include <sys/wait.h>
#include <unistd.h>

#include "meter.h"

int main(int argc, char **argv)
{
	struct measurement total = {};
	int wait_status;
	pid_t child_pid;

	if (argc < 2)
		errx(1, "usage: measure PROGRAM [ARGUMENT]...");

	meter_start();
	interval_begin(&total);
	child_pid = fork();
	if (!child_pid) {
		execvp(argv[1], argv + 1);
		err(127, "%s", argv[1]);
	}
	if (child_pid < 0 || waitpid(child_pid, &wait_status, 0) < 0)
		err(1, "running %s", argv[1]);
	interval_end(&total);
	meter_stop();

	measurement_print("program", 1, &total);
	return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}
