// SPDX-License-Identifier: GPL-2.0
/*
 * mix PROCESSES EXEMPT CALLS MICROSECONDS: pass a token around a ring of PROCESSES
 * processes for MICROSECONDS, and print the mean cost of one process's turn. A turn
 * has CALLS system calls besides the pipes'. If the program starts exempt, only the
 * first EXEMPT processes remain so.
 */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/io.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../guest/operation.h"

#define PORT_COUNT		65536
/* Each turn can cause a VM exit, so this exceeds the burst of exemption's rate limit. */
#define WARMUP_TURN_COUNT	192

static long call_count;

static bool receive_token(int input_fd)
{
	char token;

	return check_result(read(input_fd, &token, 1), "read");
}

static void run_turn(int output_fd)
{
	for (long i = 0; i < call_count; i++)
		getppid();
	expect_result(write(output_fd, "", 1), 1, "write");
}

/* Start a process that reads from @input_fd, and return the descriptor of its output. */
static int start_process(int input_fd, int ring_output_fd, bool exempt)
{
	int pipe_fds[2];

	check_result(pipe(pipe_fds), "pipe");
	if (!check_result(fork(), "fork")) {
		close(ring_output_fd);
		if (!exempt)
			check_result(ioperm(0, PORT_COUNT, 0), "ioperm");
		while (receive_token(input_fd))
			run_turn(pipe_fds[1]);
		_exit(0);
	}
	close(input_fd);
	close(pipe_fds[1]);
	return pipe_fds[0];
}

int main(int argc, char **argv)
{
	long process_count, exempt_count, turn_count;
	struct measurement total = {};
	int pipe_fds[2], input_fd;
	int64_t end_ns;

	if (argc != 5 || atol(argv[1]) < 1)
		errx(1, "usage: mix PROCESSES EXEMPT CALLS MICROSECONDS");
	process_count = atol(argv[1]);
	exempt_count = atol(argv[2]);
	call_count = atol(argv[3]);

	/* Under this policy a wakeup never preempts, so each turn takes the same path. */
	check_result(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){}),
		     "sched_setscheduler");
	check_result(pipe(pipe_fds), "pipe");
	input_fd = pipe_fds[0];
	for (long index = 1; index < process_count; index++)
		input_fd = start_process(input_fd, pipe_fds[1], index < exempt_count);

	meter_start();
	for (turn_count = 0; turn_count < WARMUP_TURN_COUNT; turn_count += process_count) {
		run_turn(pipe_fds[1]);
		receive_token(input_fd);
	}

	end_ns = get_time_ns() + atol(argv[4]) * 1000;
	interval_begin(&total);
	for (turn_count = 0; get_time_ns() < end_ns; turn_count += process_count) {
		run_turn(pipe_fds[1]);
		if (!receive_token(input_fd))
			errx(1, "a process of the ring has exited");
	}
	interval_end(&total);
	meter_stop();

	close(pipe_fds[1]);
	while (wait(NULL) > 0)
		;
	measurement_print("turn", turn_count, &total);
	return 0;
}
