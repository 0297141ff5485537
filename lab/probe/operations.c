// SPDX-License-Identifier: GPL-2.0
/* The kernel entry paths that the probe measures and repeats. */
#define _GNU_SOURCE
#include <cpuid.h>
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

#include "probe.h"

#define RESERVED_BYTES	(8UL << 20)
#define CHUNK_BYTES	(1UL << 20)

static char *fault_page;

static void drop_page(void)
{
	if (!fault_page)
		fault_page = map_anonymous(PAGE_SIZE, MAP_PRIVATE);
	madvise(fault_page, PAGE_SIZE, MADV_DONTNEED);
}

static void do_nothing(void)
{
}

static void do_syscall(void)
{
	syscall(SYS_getppid);
}

static void do_fault(void)
{
	asm volatile("cmpb $0, %0" : : "m"(*fault_page) : "cc");
}

/* A system call with one page fault in kernel mode, and so one return to kernel mode. */
static void do_kernel_fault(void)
{
	if (syscall(SYS_time, PAGE_SIZE) != -1 || errno != EFAULT)
		errx(1, "time(%#lx) did not fail with EFAULT", PAGE_SIZE);
}

/* The coarse clock advances in the timer interrupt, and is read without a system call. */
static void do_interrupt(void)
{
	struct timespec start_time, current_time;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &start_time);
	do {
		clock_gettime(CLOCK_MONOTONIC_COARSE, &current_time);
	} while (current_time.tv_nsec == start_time.tv_nsec);
}

static int request_pipe[2], response_pipe[2];

static void start_echo_process(void)
{
	char token;

	if (request_pipe[1])
		return;
	if (pipe(request_pipe) || pipe(response_pipe))
		err(1, "pipe");
	if (fork_or_exit())
		return;
	close(request_pipe[1]);
	while (read(request_pipe[0], &token, 1) == 1 && write(response_pipe[1], &token, 1) == 1)
		;
	_exit(0);
}

static void do_switch(void)
{
	char token = 0;

	if (write(request_pipe[1], &token, 1) != 1 || read(response_pipe[0], &token, 1) != 1)
		err(1, "pipe round trip to the echo process");
}

static void do_fork(void)
{
	pid_t child_pid = fork_or_exit();

	if (!child_pid)
		_exit(0);
	wait_for_child(child_pid);
}

static void do_exec(void)
{
	pid_t child_pid = fork_or_exit();

	if (!child_pid) {
		execlp(program_invocation_name, program_invocation_name, "true", NULL);
		err(1, "exec");
	}
	wait_for_child(child_pid);
}

static void do_vm_exit(void)
{
	unsigned int ax, bx, cx, dx;

	__cpuid(0, ax, bx, cx, dx);
}

static const struct operation operations[] = {
	{ "nothing", NULL, do_nothing },
	{ "syscall", NULL, do_syscall },
	{ "fault", drop_page, do_fault },
	{ "kernel-fault", NULL, do_kernel_fault },
	{ "interrupt", NULL, do_interrupt },
	{ "switch", start_echo_process, do_switch },
	{ "fork", NULL, do_fork },
	{ "exec", NULL, do_exec },
	{ "vm-exit", NULL, do_vm_exit },
};

const struct operation *find_operation(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(operations); i++)
		if (!strcmp(name, operations[i].name))
			return &operations[i];
	errx(1, "unknown operation '%s'", name);
}

/* Each batch waits for a line of input, so that the caller can read KVM's counters around it. */
void cmd_repeat(char **args)
{
	const struct operation *operation = find_operation(args[0]);
	unsigned long run_count = parse_number(args[1]);
	char line[16];

	drop_privileges();
	while (fgets(line, sizeof(line), stdin)) {
		for (unsigned long run = 0; run < run_count; run++) {
			if (operation->prepare)
				operation->prepare();
			operation->run();
		}
		print_result("runs", run_count);
	}
}

static unsigned long get_free_bytes(void)
{
	struct sysinfo info;

	if (sysinfo(&info))
		err(1, "sysinfo");
	return info.freeram * info.mem_unit;
}

/* The first access to a frame causes a VM exit on any KVM, so populate the EPT in advance. */
void cmd_touch_memory(char **args)
{
	unsigned long page_count = 0;

	while (get_free_bytes() > RESERVED_BYTES) {
		char *chunk = map_anonymous(CHUNK_BYTES, MAP_PRIVATE);

		for (size_t offset = 0; offset < CHUNK_BYTES; offset += PAGE_SIZE, page_count++)
			chunk[offset] = 1;
	}
	print_result("pages", page_count);
}
