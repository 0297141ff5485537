// SPDX-License-Identifier: GPL-2.0
#define _GNU_SOURCE
#include <err.h>
#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "oracle.h"
#include "probe.h"

#define NOBODY_ID	65534

void print_result(const char *name, unsigned long value)
{
	printf("%s %lu\n", name, value);
	fflush(stdout);
}

unsigned long parse_number(const char *text)
{
	char *parse_end;
	unsigned long value = strtoul(text, &parse_end, 0);

	if (parse_end == text || *parse_end)
		errx(1, "'%s' is not a number", text);
	return value;
}

void drop_privileges(void)
{
	if (!getuid() && (setgroups(0, NULL) || setgid(NOBODY_ID) || setuid(NOBODY_ID)))
		err(1, "dropping privileges");
}

/* Without the oracle, every address would appear hidden. */
void require_oracle(void)
{
	if (!oracle_is_present())
		errx(1, "leak oracle not found: this command requires the lab's emulator");
}

void *map_anonymous(size_t size, int sharing_flag)
{
	void *memory =
		mmap(NULL, size, PROT_READ | PROT_WRITE, sharing_flag | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

pid_t fork_or_exit(void)
{
	pid_t child_pid = fork();

	if (child_pid < 0)
		err(1, "fork");
	return child_pid;
}

void wait_for_child(pid_t child_pid)
{
	int wait_status;

	if (waitpid(child_pid, &wait_status, 0) < 0)
		err(1, "waitpid");
	if (wait_status)
		errx(1, "child %d exited with wait status %#x", child_pid, wait_status);
}

static void cmd_true(char **args)
{
}

static const struct command {
	const char *name;
	int nr_args;
	const char *help;
	void (*run)(char **args);
} commands[] = {
	{ "plant", 0, ": store a secret in kernel memory (requires root)", cmd_plant },
	{ "read", 1, " ADDRESS: try to read the secret", cmd_read },
	{ "vmfunc", 1, " ADDRESS: read the secret after each VMFUNC", cmd_vmfunc },
	{ "sweep", 0, ": count the pages of the upper half that translate", cmd_sweep },
	{ "count", 1, " OPERATION: minimum TSC ticks per run", cmd_count },
	{ "count-interrupt", 0, ": guest instructions of an interrupt", cmd_count_interrupt },
	{ "repeat", 2, " OPERATION N: N runs for each line of input", cmd_repeat },
	{ "touch-memory", 0, ": write to nearly all free memory", cmd_touch_memory },
	{ "load", 3, " ADDRESS DISK N: fork, signal and do I/O, reading the secret", cmd_load },
	{ "true", 0, ": do nothing", cmd_true },
};

int main(int argc, char **argv)
{
	const struct command *commands_end = commands + ARRAY_SIZE(commands);
	const struct command *command;

	for (command = commands; command < commands_end; command++) {
		if (argc == command->nr_args + 2 && !strcmp(argv[1], command->name)) {
			command->run(argv + 2);
			return 0;
		}
	}
	for (command = commands; command < commands_end; command++)
		fprintf(stderr, "probe %s%s\n", command->name, command->help);
	return 2;
}
