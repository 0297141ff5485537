// SPDX-License-Identifier: GPL-2.0
/*
 * Runs shell commands for the lab, in the emulated host and in its guests. The
 * commands are multiplexed as frames over standard input and output.
 * lab/eptilab/agent.py is the client.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#define NR_CHANNELS	64
#define OUTPUT_CHUNK_SIZE	4096
#define STDIN_PIPE_SIZE	(1 << 20)

enum frame_type {
	FRAME_RUN = 1,		/* data: a shell command */
	FRAME_RUN_TERMINAL,	/* data: a shell command to run on a pseudo-terminal */
	FRAME_STDIN,		/* data: input for the command; a length of 0 closes its stdin */
	FRAME_KILL,
	FRAME_READY,
	FRAME_STDOUT,
	FRAME_STDERR,
	FRAME_EXIT,		/* data: one byte, the exit status in the shell's encoding */
};

struct frame {
	uint8_t type;
	uint8_t channel;
	uint16_t length;
	char data[UINT16_MAX + 1];
};

#define HEADER_SIZE	offsetof(struct frame, data)

/* The stdout and stderr of channel n are entries 2n and 2n + 1 of poll_fds[]. */
enum { POLL_REQUESTS = 2 * NR_CHANNELS, POLL_CHILDREN, NR_POLL_FDS };

static struct pollfd poll_fds[NR_POLL_FDS];
static pid_t child_pids[NR_CHANNELS];
static int stdin_fds[NR_CHANNELS];
static sigset_t sigchld_mask;

static bool write_all(int fd, const void *data, size_t size)
{
	while (size) {
		ssize_t byte_count = write(fd, data, size);

		if (byte_count < 0)
			return false;
		data = (const char *)data + byte_count;
		size -= byte_count;
	}
	return true;
}

static void close_fd(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

static void kill_channel(int channel)
{
	if (!child_pids[channel])
		return;
	/* The child may not have created its process group yet. */
	kill(child_pids[channel], SIGKILL);
	kill(-child_pids[channel], SIGKILL);
}

static void read_all(void *data, size_t size)
{
	while (size) {
		ssize_t byte_count = read(STDIN_FILENO, data, size);

		if (byte_count <= 0) {
			for (int channel = 0; channel < NR_CHANNELS; channel++)
				kill_channel(channel);
			exit(0);
		}
		data = (char *)data + byte_count;
		size -= byte_count;
	}
}

static void send_frame(enum frame_type type, int channel, const void *data, size_t length)
{
	static struct frame frame;

	frame.type = type;
	frame.channel = channel;
	frame.length = length;
	memcpy(frame.data, data, length);
	if (!write_all(STDOUT_FILENO, &frame, HEADER_SIZE + length))
		err(1, "write");
}

static void exec_shell(const char *command)
{
	sigprocmask(SIG_UNBLOCK, &sigchld_mask, NULL);
	signal(SIGPIPE, SIG_DFL);
	execl("/bin/sh", "sh", "-c", command, NULL);
	err(127, "/bin/sh");
}

static void spawn_with_pipes(int channel, const char *command)
{
	int stdin_pipe[2], stdout_pipe[2], stderr_pipe[2];

	if (pipe2(stdin_pipe, O_CLOEXEC) || pipe2(stdout_pipe, O_CLOEXEC) ||
	    pipe2(stderr_pipe, O_CLOEXEC))
		err(1, "pipe");
	/* A write to a full pipe blocks every channel, so enlarge the pipe. */
	fcntl(stdin_pipe[1], F_SETPIPE_SZ, STDIN_PIPE_SIZE);

	child_pids[channel] = fork();
	if (child_pids[channel] < 0)
		err(1, "fork");
	if (!child_pids[channel]) {
		setsid();
		dup2(stdin_pipe[0], STDIN_FILENO);
		dup2(stdout_pipe[1], STDOUT_FILENO);
		dup2(stderr_pipe[1], STDERR_FILENO);
		exec_shell(command);
	}
	close(stdin_pipe[0]);
	close(stdout_pipe[1]);
	close(stderr_pipe[1]);
	stdin_fds[channel] = stdin_pipe[1];
	poll_fds[2 * channel].fd = stdout_pipe[0];
	poll_fds[2 * channel + 1].fd = stderr_pipe[0];
}

static void spawn_on_terminal(int channel, const char *command)
{
	int master_fd;

	child_pids[channel] = forkpty(&master_fd, NULL, NULL, NULL);
	if (child_pids[channel] < 0)
		err(1, "forkpty");
	if (!child_pids[channel])
		exec_shell(command);
	fcntl(master_fd, F_SETFD, FD_CLOEXEC);
	stdin_fds[channel] = fcntl(master_fd, F_DUPFD_CLOEXEC, 0);
	poll_fds[2 * channel].fd = master_fd;
}

static void handle_request(void)
{
	static struct frame frame;

	read_all(&frame, HEADER_SIZE);
	read_all(frame.data, frame.length);
	frame.data[frame.length] = '\0';
	if (frame.channel >= NR_CHANNELS)
		errx(1, "frame.channel is %d, must be below %d", frame.channel, NR_CHANNELS);

	switch (frame.type) {
	case FRAME_RUN:
		spawn_with_pipes(frame.channel, frame.data);
		break;
	case FRAME_RUN_TERMINAL:
		spawn_on_terminal(frame.channel, frame.data);
		break;
	case FRAME_STDIN:
		if (!frame.length || !write_all(stdin_fds[frame.channel], frame.data, frame.length))
			close_fd(&stdin_fds[frame.channel]);
		break;
	case FRAME_KILL:
		kill_channel(frame.channel);
		break;
	default:
		errx(1, "invalid frame.type %d", frame.type);
	}
}

static void forward_output(int poll_index)
{
	char data[OUTPUT_CHUNK_SIZE];
	ssize_t byte_count = read(poll_fds[poll_index].fd, data, sizeof(data));

	if (byte_count > 0)
		send_frame(poll_index % 2 ? FRAME_STDERR : FRAME_STDOUT, poll_index / 2,
			   data, byte_count);
	else
		close_fd(&poll_fds[poll_index].fd);
}

/* A command is complete when its process exits, even if a daemon keeps its output open. */
static void finish_command(int channel, int wait_status)
{
	uint8_t exit_status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) :
						       128 + WTERMSIG(wait_status);

	for (int index = 2 * channel; index < 2 * channel + 2; index++) {
		while (poll(&poll_fds[index], 1, 0) > 0)
			forward_output(index);
		close_fd(&poll_fds[index].fd);
	}
	close_fd(&stdin_fds[channel]);
	child_pids[channel] = 0;
	send_frame(FRAME_EXIT, channel, &exit_status, sizeof(exit_status));
}

static void reap_children(void)
{
	struct signalfd_siginfo signal_info;
	int wait_status;
	pid_t pid;

	if (read(poll_fds[POLL_CHILDREN].fd, &signal_info, sizeof(signal_info)) < 0)
		err(1, "signalfd");
	while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0)
		for (int channel = 0; channel < NR_CHANNELS; channel++)
			if (child_pids[channel] == pid)
				finish_command(channel, wait_status);
}

static void set_stdin_raw_mode(void)
{
	struct termios terminal_settings;

	if (tcgetattr(STDIN_FILENO, &terminal_settings))
		return;
	cfmakeraw(&terminal_settings);
	cfsetspeed(&terminal_settings, B115200);
	terminal_settings.c_cflag |= CLOCAL;
	tcsetattr(STDIN_FILENO, TCSANOW, &terminal_settings);
}

int main(void)
{
	set_stdin_raw_mode();
	signal(SIGPIPE, SIG_IGN);
	sigemptyset(&sigchld_mask);
	sigaddset(&sigchld_mask, SIGCHLD);
	sigprocmask(SIG_BLOCK, &sigchld_mask, NULL);

	memset(stdin_fds, -1, sizeof(stdin_fds));
	for (int index = 0; index < NR_POLL_FDS; index++)
		poll_fds[index] = (struct pollfd){ .fd = -1, .events = POLLIN };
	poll_fds[POLL_REQUESTS].fd = STDIN_FILENO;
	poll_fds[POLL_CHILDREN].fd = signalfd(-1, &sigchld_mask, SFD_CLOEXEC);

	send_frame(FRAME_READY, 0, "", 0);
	for (;;) {
		if (poll(poll_fds, NR_POLL_FDS, -1) < 0)
			continue;
		for (int index = 0; index < POLL_REQUESTS; index++)
			if (poll_fds[index].revents)
				forward_output(index);
		if (poll_fds[POLL_CHILDREN].revents)
			reap_children();
		if (poll_fds[POLL_REQUESTS].revents)
			handle_request();
	}
}
