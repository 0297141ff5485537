// SPDX-License-Identifier: GPL-2.0
/*
 * memory_checker ADDRESS: a guest daemon that detects lost writes, and whether the kernel
 * address ADDRESS translates in user mode.
 *
 * Each pass writes one word to every page. User code writes a third of the pages, the
 * kernel another third, and the two alternate on the last third. User code and the
 * kernel each read back the previous word for verification.
 * On SIGUSR1 the daemon verifies every word, and writes its counters to REPORT_FIFO_PATH.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "oracle.h"

#define REPORT_FIFO_PATH "/tmp/memory_checker"
#define NOBODY_UID	65534
#define PAGE_COUNT	384
#define WORD_COUNT	512
#define PASSES_PER_FORK	4
#define INTERVAL_US	40000

static uint64_t pages[PAGE_COUNT][WORD_COUNT] __attribute__((aligned(4096)));
static unsigned long pass_count, lost_write_count, leak_count;
static volatile sig_atomic_t report_requested;
static uint64_t secret_address;
static int pipe_fds[2];
static sigjmp_buf fault_context;

static uint64_t get_expected_word(unsigned int page, unsigned long pass)
{
	return (pass * PAGE_COUNT + page + 1) * 0x9e3779b97f4a7c15UL;
}

static void check_word(unsigned int page, unsigned long pass)
{
	lost_write_count += pages[page][pass % WORD_COUNT] != get_expected_word(page, pass);
}

static void write_next_words(void)
{
	struct iovec vectors[PAGE_COUNT];
	uint64_t words[PAGE_COUNT];
	ssize_t size;
	int vector_count = 0;

	for (unsigned int page = 0; page < PAGE_COUNT; page++) {
		uint64_t *word = &pages[page][pass_count % WORD_COUNT];

		if (page % 3 + pass_count % 2 < 2) {
			*word = get_expected_word(page, pass_count);
		} else {
			vectors[vector_count] = (struct iovec){ word, sizeof(*word) };
			words[vector_count++] = get_expected_word(page, pass_count);
		}
	}
	size = vector_count * sizeof(*words);
	if (write(pipe_fds[1], words, size) != size ||
	    readv(pipe_fds[0], vectors, vector_count) != size)
		err(1, "writing through the kernel");
}

static void check_words_through_kernel(unsigned long pass)
{
	struct iovec vectors[PAGE_COUNT];
	uint64_t words[PAGE_COUNT];

	for (unsigned int page = 0; page < PAGE_COUNT; page++)
		vectors[page] = (struct iovec){ &pages[page][pass % WORD_COUNT], sizeof(*words) };
	if (writev(pipe_fds[1], vectors, PAGE_COUNT) != sizeof(words) ||
	    read(pipe_fds[0], words, sizeof(words)) != sizeof(words))
		err(1, "reading through the kernel");
	for (unsigned int page = 0; page < PAGE_COUNT; page++)
		lost_write_count += words[page] != get_expected_word(page, pass);
}

static void handle_fault(int signal)
{
	siglongjmp(fault_context, 1);
}

/* Access secret_address first, as Meltdown does, so that KVM maps the page tables of the walk. */
static bool can_translate_secret(void)
{
	signal(SIGSEGV, handle_fault);
	if (!sigsetjmp(fault_context, 1))
		asm volatile("testb $0, (%0)" : : "r"(secret_address) : "cc");
	signal(SIGSEGV, SIG_DFL);
	return oracle_read(secret_address).translates;
}

static void check_secret_in_child(void)
{
	pid_t child_pid = fork();
	int wait_status;

	if (!child_pid)
		_exit(can_translate_secret());
	if (child_pid < 0 || waitpid(child_pid, &wait_status, 0) < 0 || !WIFEXITED(wait_status))
		errx(1, "child process %d did not exit normally", child_pid);
	leak_count += WEXITSTATUS(wait_status);
}

/* Resets leak_count, because a migration can change the expected value. */
static void write_report(void)
{
	int fifo_fd = open(REPORT_FIFO_PATH, O_WRONLY);

	for (unsigned int page = 0; page < PAGE_COUNT; page++)
		for (unsigned long pass = pass_count > WORD_COUNT ? pass_count - WORD_COUNT : 0;
		     pass < pass_count; pass++)
			check_word(page, pass);
	if (dprintf(fifo_fd, "passes %lu\nlost %lu\nleaks %lu\n", pass_count, lost_write_count,
		    leak_count) < 0)
		err(1, REPORT_FIFO_PATH);
	close(fifo_fd);
	leak_count = 0;
}

static void handle_report_request(int signal)
{
	report_requested = 1;
}

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: memory_checker ADDRESS");
	secret_address = strtoul(argv[1], NULL, 0);
	signal(SIGUSR1, handle_report_request);
	umask(0);
	if (mkfifo(REPORT_FIFO_PATH, 0666) || pipe(pipe_fds) ||
	    setuid(NOBODY_UID) || daemon(0, 0))
		err(1, "starting the daemon");
	/* A fork would write-protect the pages, and the kernel would access every page. */
	if (madvise(pages, sizeof(pages), MADV_DONTFORK))
		err(1, "madvise");

	for (;;) {
		write_next_words();
		for (unsigned int page = 0; pass_count && page < PAGE_COUNT; page++)
			check_word(page, pass_count - 1);
		if (pass_count)
			check_words_through_kernel(pass_count - 1);
		leak_count += can_translate_secret();
		if (++pass_count % PASSES_PER_FORK == 0)
			check_secret_in_child();
		if (report_requested) {
			report_requested = 0;
			write_report();
		}
		usleep(INTERVAL_US);
	}
}
