// SPDX-License-Identifier: GPL-2.0
/*
 * micro OPERATION SIZE MICROSECONDS: time one of the operations that LEBench
 * covers. SIZE is in pages, bytes or descriptors.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../guest/operation.h"

#define PAGE_SIZE	4096
#define MAX_DESCRIPTORS	1000

static long size;
static int file_fd, socket_fds[2], request_pipe[2], response_pipe[2], epoll_fd;
static char *buffer, *mapping;
static struct pollfd poll_fds[MAX_DESCRIPTORS];
static fd_set descriptor_set;

static void call_getpid(void)
{
	syscall(SYS_getpid);
}

static void start_echo_process(void)
{
	char token;

	check_result(pipe(request_pipe), "pipe");
	check_result(pipe(response_pipe), "pipe");
	if (check_result(fork(), "fork"))
		return;
	close(request_pipe[1]);
	while (read(request_pipe[0], &token, 1) == 1 && write(response_pipe[1], &token, 1) == 1)
		;
	_exit(0);
}

static void switch_twice(void)
{
	char token = 0;

	expect_result(write(request_pipe[1], &token, 1), 1, "write");
	expect_result(read(response_pipe[0], &token, 1), 1, "read");
}

static void *exit_thread(void *unused)
{
	return NULL;
}

static void create_thread(void)
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, exit_thread, NULL) || pthread_join(thread, NULL))
		errx(1, "cannot create a thread");
}

/* Disable huge pages, so that the amount of work is proportional to the size. */
static void map_memory(void)
{
	mapping = mmap(NULL, size * PAGE_SIZE, PROT_READ | PROT_WRITE,
		       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	check_result((long)mapping, "mmap");
	madvise(mapping, size * PAGE_SIZE, MADV_NOHUGEPAGE);
}

static void write_pages(void)
{
	for (long page = 0; page < size; page++)
		mapping[page * PAGE_SIZE] = 1;
}

static void fill_buffer(void)
{
	map_memory();
	write_pages();
	buffer = mapping;
}

static void fork_and_wait(void)
{
	if (!check_result(fork(), "fork"))
		_exit(0);
	check_result(wait(NULL), "wait");
}

static void write_file(void)
{
	expect_result(pwrite(file_fd, buffer, size * PAGE_SIZE, 0), size * PAGE_SIZE, "write");
}

static void read_file(void)
{
	expect_result(pread(file_fd, buffer, size * PAGE_SIZE, 0), size * PAGE_SIZE, "read");
}

static void create_file(void)
{
	fill_buffer();
	file_fd = check_result(open(".", O_TMPFILE | O_RDWR, 0600), "open");
	write_file();
}

static void map_file(void)
{
	mapping = mmap(NULL, size * PAGE_SIZE, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file_fd, 0);
	check_result((long)mapping, "mmap");
}

static void unmap_memory(void)
{
	check_result(munmap(mapping, size * PAGE_SIZE), "munmap");
}

static void connect_sockets(void)
{
	buffer = calloc(1, size);
	check_result(socketpair(AF_UNIX, SOCK_STREAM, 0, socket_fds), "socketpair");
}

static void send_message(void)
{
	expect_result(send(socket_fds[0], buffer, size, MSG_DONTWAIT), size, "send");
}

static void receive_message(void)
{
	expect_result(recv(socket_fds[1], buffer, size, MSG_DONTWAIT), size, "recv");
}

static void open_descriptors(void)
{
	if (size > MAX_DESCRIPTORS)
		errx(1, "SIZE %ld exceeds the limit of %d descriptors", size, MAX_DESCRIPTORS);
	epoll_fd = check_result(epoll_create1(0), "epoll_create");
	for (long i = 0; i < size; i++) {
		struct epoll_event event = { .events = EPOLLIN };
		int ready_fd = check_result(eventfd(1, 0), "eventfd");

		poll_fds[i] = (struct pollfd){ .fd = ready_fd, .events = POLLIN };
		FD_SET(ready_fd, &descriptor_set);
		check_result(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, ready_fd, &event), "epoll_ctl");
	}
}

static void call_select(void)
{
	expect_result(select(poll_fds[size - 1].fd + 1, &descriptor_set, NULL, NULL, NULL), size,
		      "select");
}

static void call_poll(void)
{
	expect_result(poll(poll_fds, size, 0), size, "poll");
}

static void call_epoll(void)
{
	static struct epoll_event events[MAX_DESCRIPTORS];

	expect_result(epoll_wait(epoll_fd, events, size, 0), size, "epoll_wait");
}

static const struct operation operations[] = {
	{ "getpid", do_nothing, do_nothing, call_getpid, do_nothing },
	{ "switch", start_echo_process, do_nothing, switch_twice, do_nothing },
	{ "thread", do_nothing, do_nothing, create_thread, do_nothing },
	{ "fork", fill_buffer, do_nothing, fork_and_wait, do_nothing },
	{ "read", create_file, do_nothing, read_file, do_nothing },
	{ "write", create_file, do_nothing, write_file, do_nothing },
	{ "mmap", create_file, do_nothing, map_file, unmap_memory },
	{ "munmap", create_file, map_file, unmap_memory, do_nothing },
	{ "fault", do_nothing, map_memory, write_pages, unmap_memory },
	{ "send", connect_sockets, do_nothing, send_message, receive_message },
	{ "recv", connect_sockets, send_message, receive_message, do_nothing },
	{ "select", open_descriptors, do_nothing, call_select, do_nothing },
	{ "poll", open_descriptors, do_nothing, call_poll, do_nothing },
	{ "epoll", open_descriptors, do_nothing, call_epoll, do_nothing },
};

int main(int argc, char **argv)
{
	size = argc == 4 ? atol(argv[2]) : 0;
	if (size <= 0)
		errx(1, "usage: micro OPERATION SIZE MICROSECONDS");
	measure_operation(find_operation(operations, ARRAY_SIZE(operations), argv[1]), 1,
			  atol(argv[3]));
	return 0;
}
