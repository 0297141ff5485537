// SPDX-License-Identifier: GPL-2.0
/*
 * qemu_proxy QEMU [ARGUMENT]...
 *
 * Runs QEMU in the lab's host, and answers each line on the guest's second
 * serial port with a decimal number:
 *
 *   stat NAME       a KVM statistic of the VM, or 0 if it does not exist
 *   listed TEXT     whether a line of EPTI's audit starts with TEXT
 *   peek ADDRESS    the word at a hexadecimal guest-physical address
 *   stop            0, after it has stopped the VM at its next ORACLE_HOLD_FOR_HOST
 *                   and passed the RIP that QEMU reported to oracle_release()
 */
#define _GNU_SOURCE
#include <err.h>
#include <glob.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "oracle.h"

#define POLL_MICROSECONDS	200
#define MAX_POLLS		500

static pid_t qemu_pid;
static FILE *monitor;

/*
 * Creates a socket pair and returns the proxy's end. Stores QEMU's end in @qemu_fd,
 * and the -chardev argument for it in @chardev.
 */
static FILE *create_channel(const char *id, char **chardev, int *qemu_fd)
{
	int fds[2];

	if (socketpair(AF_UNIX, SOCK_STREAM, 0, fds) ||
	    asprintf(chardev, "socket,id=%s,fd=%d", id, fds[1]) < 0)
		err(1, "cannot create the socket pair for chardev '%s'", id);
	*qemu_fd = fds[1];
	return fdopen(fds[0], "r");
}

static FILE *start_qemu(int argc, char **argv)
{
	char *extra_arguments[9] = { "-chardev", NULL, "-mon", "monitor,mode=control",
				     "-chardev", NULL, "-serial", "chardev:guest", NULL };
	char **command = malloc(argc * sizeof(*argv) + sizeof(extra_arguments));
	int qemu_fds[2];
	FILE *guest_channel;

	if (!command)
		err(1, "malloc");
	monitor = create_channel("monitor", &extra_arguments[1], &qemu_fds[0]);
	guest_channel = create_channel("guest", &extra_arguments[5], &qemu_fds[1]);
	memcpy(mempcpy(command, argv, argc * sizeof(*argv)), extra_arguments,
	       sizeof(extra_arguments));

	qemu_pid = fork();
	if (qemu_pid < 0)
		err(1, "fork");
	if (!qemu_pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		execvp(command[0], command);
		err(127, "%s", command[0]);
	}
	close(qemu_fds[0]);
	close(qemu_fds[1]);
	free(command);
	return guest_channel;
}

static const char *read_qmp_response(void)
{
	static char *line;
	static size_t size;

	while (getline(&line, &size, monitor) > 0) {
		if (!strncmp(line, "{\"error\"", 8))
			errx(1, "QMP command failed: %s", line);
		if (!strncmp(line, "{\"return\"", 9))
			return line;
	}
	errx(1, "unexpected end of file on the QMP socket");
}

static void run_qmp_command(const char *command)
{
	dprintf(fileno(monitor), "{\"execute\": \"%s\"}\n", command);
	read_qmp_response();
}

/* Runs an HMP command, and returns the hexadecimal number after @label in its output. */
static unsigned long query_monitor(const char *command, const char *argument, const char *label)
{
	const char *match;

	dprintf(fileno(monitor),
		"{\"execute\": \"human-monitor-command\", \"arguments\": {\"command-line\": \"%s%s\"}}\n",
		command, argument);
	match = strstr(read_qmp_response(), label);
	if (!match)
		errx(1, "output of HMP command '%s' does not contain '%s'", command, label);
	return strtoul(match + strlen(label), NULL, 16);
}

/* Opens the VM's debugfs file @name. Returns NULL if the file does not exist. */
static FILE *open_debugfs(const char *name)
{
	char pattern[128];
	glob_t matches;
	FILE *file;

	snprintf(pattern, sizeof(pattern), "/sys/kernel/debug/kvm/%d-*/%s", qemu_pid, name);
	if (glob(pattern, 0, NULL, &matches))
		return NULL;
	file = fopen(matches.gl_pathv[0], "r");
	if (!file)
		err(1, "%s", matches.gl_pathv[0]);
	globfree(&matches);
	return file;
}

static unsigned long read_stat(const char *name)
{
	FILE *file = open_debugfs(name);
	unsigned long value;

	if (!file)
		return 0;
	if (fscanf(file, "%lu", &value) != 1)
		errx(1, "statistic '%s' is not a number", name);
	fclose(file);
	return value;
}

static bool is_in_audit(const char *prefix)
{
	FILE *file = open_debugfs("epti_audit");
	bool found = false;
	char line[128];

	if (!file)
		return false;
	while (fgets(line, sizeof(line), file))
		found |= !strncmp(line, prefix, strlen(prefix));
	fclose(file);
	return found;
}

static void stop_vm_at_hold(void)
{
	for (int poll_count = 0; !oracle_is_waiting_for_host(); poll_count++) {
		if (poll_count == MAX_POLLS)
			return;
		usleep(POLL_MICROSECONDS);
	}
	run_qmp_command("stop");
	/* The label "IP=" matches RIP, or EIP in 32-bit code. */
	oracle_release(query_monitor("info registers", "", "IP="));
	run_qmp_command("cont");
}

static unsigned long handle_request(const char *request)
{
	char argument[64];

	if (sscanf(request, "stat %63s", argument) == 1)
		return read_stat(argument);
	if (sscanf(request, "listed %63[^\n]", argument) == 1)
		return is_in_audit(argument);
	if (sscanf(request, "peek %63s", argument) == 1)
		return query_monitor("xp /1gx 0x", argument, ": 0x");
	if (strcmp(request, "stop\n"))
		errx(1, "unknown request: %s", request);
	stop_vm_at_hold();
	return 0;
}

int main(int argc, char **argv)
{
	const struct sched_param realtime_priority = { .sched_priority = 1 };
	bool is_qmp_negotiated = false;
	char request[128];
	FILE *guest_channel;
	int status;

	if (argc < 2)
		errx(2, "usage: qemu_proxy QEMU [ARGUMENT]...");
	guest_channel = start_qemu(argc - 1, argv + 1);
	/* Preempt the vCPU thread: a vCPU that resumes after a timer interrupt leaves its stub. */
	if (sched_setscheduler(0, SCHED_FIFO, &realtime_priority))
		err(1, "sched_setscheduler");
	while (fgets(request, sizeof(request), guest_channel)) {
		if (!is_qmp_negotiated)
			run_qmp_command("qmp_capabilities");
		is_qmp_negotiated = true;
		dprintf(fileno(guest_channel), "%lu\n", handle_request(request));
	}
	if (waitpid(qemu_pid, &status, 0) < 0)
		err(1, "waitpid");
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
