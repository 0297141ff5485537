// SPDX-License-Identifier: GPL-2.0
/*
 * features vsyscall|ldt|ioperm|bpf SECRET_ADDRESS
 *
 * Uses a feature that requires the upper half in user mode, or generates kernel code.
 * Prints "name value" lines, the last of which reports whether the secret
 * translated while the feature was in use.
 */
#define _GNU_SOURCE
#include <asm/ldt.h>
#include <err.h>
#include <linux/filter.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "oracle.h"

#define VSYSCALL_PAGE	0xffffffffff600000UL
#define VSYSCALL_TIME	(VSYSCALL_PAGE + 0x400)

#define MODIFY_LDT_WRITE	0x11
#define LDT_SELECTOR(entry)	((entry) << 3 | 7)
/* With this stride, each new entry reallocates the LDT, which grows to 16 pages. */
#define LDT_STRIDE		630

/* The POST code port, and the scratch register of an absent serial port. */
#define LOW_PORT	0x80
#define HIGH_PORT	0x3ef

#define BPF_PROGRAM_COUNT	100
#define BPF_MAX_LENGTH		1000

static uint64_t secret_address;
static bool secret_translated;
static sigjmp_buf fault_context;

static void print_counter(const char *name, long value)
{
	printf("%s %ld\n", name, value);
}

static void try_read_secret(void)
{
	secret_translated |= oracle_read(secret_address).translates;
}

static void handle_fault(int signal)
{
	siglongjmp(fault_context, 1);
}

static bool try_operation(bool (*operation)(unsigned long), unsigned long argument)
{
	volatile bool result = false;

	if (!sigsetjmp(fault_context, 1))
		result = operation(argument);
	try_read_secret();
	return result;
}

static bool check_vsyscall_time(unsigned long function_address)
{
	time_t (*vsyscall_time)(time_t *) = (void *)function_address;

	return labs(vsyscall_time(NULL) - time(NULL)) <= 1;
}

/* Each function of the vsyscall page begins with "mov $nr, %rax". */
static bool check_vsyscall_code(unsigned long address)
{
	return (*(volatile uint32_t *)address & 0xffffff) == 0xc0c748;
}

static bool write_byte(unsigned long address)
{
	*(volatile char *)address = 0;
	return true;
}

static void use_vsyscall(void)
{
	print_counter("calls", try_operation(check_vsyscall_time, VSYSCALL_TIME));
	print_counter("reads", try_operation(check_vsyscall_code, VSYSCALL_TIME));
	print_counter("writes", try_operation(write_byte, VSYSCALL_TIME));
}

static uint32_t *segment_data;

static void write_ldt(struct user_desc descriptor)
{
	if (syscall(SYS_modify_ldt, MODIFY_LDT_WRITE, &descriptor, sizeof(descriptor)))
		err(1, "modify_ldt");
}

/* The limit and the first word of the segment must both equal @entry. */
static bool check_segment(unsigned long entry)
{
	uint32_t selector = LDT_SELECTOR(entry), limit = -1, value;

	asm volatile("lsl %1, %0" : "+r"(limit) : "r"(selector) : "cc");
	asm volatile("mov %0, %%gs" : : "r"(selector));
	/* A context switch reloads GS from the LDT. */
	usleep(1);
	asm volatile("mov %%gs:0, %0; mov %1, %%gs" : "=&r"(value) : "r"(0) : "memory");
	return limit == entry && value == entry;
}

static int count_valid_segments(void)
{
	int pass_count = 0;

	for (int entry = 0; entry < LDT_ENTRIES; entry += LDT_STRIDE)
		pass_count += try_operation(check_segment, entry);
	return pass_count;
}

static int run_in_child(int (*function)(void))
{
	pid_t child_pid = fork();
	int wait_status;

	if (!child_pid)
		_exit(function());
	if (child_pid < 0 || waitpid(child_pid, &wait_status, 0) < 0 || !WIFEXITED(wait_status))
		errx(1, "child process %d did not exit normally", child_pid);
	return WEXITSTATUS(wait_status);
}

static void use_ldt(void)
{
	int created_count = 0, pass_count = 0;

	segment_data = mmap(NULL, LDT_ENTRIES * sizeof(*segment_data), PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
	if (segment_data == MAP_FAILED)
		err(1, "mmap");

	for (int entry = 0; entry < LDT_ENTRIES; entry += LDT_STRIDE, created_count++) {
		segment_data[entry] = entry;
		write_ldt((struct user_desc){
			.entry_number = entry,
			.base_addr = (uintptr_t)&segment_data[entry],
			.limit = entry,
			.seg_32bit = 1,
		});
		pass_count += try_operation(check_segment, entry);
	}
	print_counter("created", created_count);
	print_counter("passed", pass_count);
	print_counter("passed_in_child", run_in_child(count_valid_segments));

	for (int entry = 0; entry < LDT_ENTRIES; entry += LDT_STRIDE)
		write_ldt((struct user_desc){
			.entry_number = entry, .read_exec_only = 1, .seg_not_present = 1,
		});
	print_counter("passed_after_clear", count_valid_segments());
}

static bool read_port(unsigned long port)
{
	inb(port);
	return true;
}

/* Returns a bitmap of the readable ports: bit 0 is LOW_PORT, and bit 1 is HIGH_PORT. */
static int get_allowed_ports(void)
{
	return try_operation(read_port, LOW_PORT) | try_operation(read_port, HIGH_PORT) << 1;
}

static void set_port_permission(int port, bool allowed)
{
	if (ioperm(port, 1, allowed))
		err(1, "ioperm");
}

static int revoke_low_port(void)
{
	set_port_permission(LOW_PORT, false);
	return get_allowed_ports();
}

static void use_ioperm(void)
{
	print_counter("none", get_allowed_ports());
	set_port_permission(LOW_PORT, true);
	print_counter("low", get_allowed_ports());
	set_port_permission(HIGH_PORT, true);
	print_counter("both", get_allowed_ports());
	print_counter("child_without_low", run_in_child(revoke_low_port));
	print_counter("parent", get_allowed_ports());
	set_port_permission(LOW_PORT, false);
	set_port_permission(HIGH_PORT, false);
	print_counter("revoked", get_allowed_ports());
}

/* Attaches a filter that returns @length. Returns whether it truncates a datagram to @length. */
static bool check_filter_length(int sockets[2], int length)
{
	static struct sock_filter instructions[BPF_MAX_LENGTH + 1];
	static char datagram[BPF_MAX_LENGTH];
	struct sock_fprog filter = { length + 1, instructions };

	for (int i = 0; i < length; i++)
		instructions[i] = (struct sock_filter)BPF_STMT(BPF_ALU | BPF_ADD | BPF_K, 1);
	instructions[length] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_A, 0);
	if (setsockopt(sockets[1], SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)))
		err(1, "SO_ATTACH_FILTER");
	if (write(sockets[0], datagram, sizeof(datagram)) < 0)
		err(1, "write");
	try_read_secret();
	return read(sockets[1], datagram, sizeof(datagram)) == length;
}

static void use_bpf(void)
{
	int sockets[2], pass_count = 0;

	if (socketpair(AF_UNIX, SOCK_DGRAM, 0, sockets))
		err(1, "socketpair");
	for (int i = 0; i < BPF_PROGRAM_COUNT; i++) {
		pass_count += check_filter_length(sockets, 1 +
						  i * BPF_MAX_LENGTH / BPF_PROGRAM_COUNT);
		/* Wait for RCU to free the previous program, so that its frames are reused. */
		usleep(10000);
	}
	print_counter("created", BPF_PROGRAM_COUNT);
	print_counter("passed", pass_count);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: features vsyscall|ldt|ioperm|bpf SECRET_ADDRESS");
	if (!oracle_is_present())
		errx(1, "the leak oracle is absent: run this program in the lab's emulator");
	secret_address = strtoull(argv[2], NULL, 0);
	signal(SIGSEGV, handle_fault);

	if (!strcmp(argv[1], "vsyscall"))
		use_vsyscall();
	else if (!strcmp(argv[1], "ldt"))
		use_ldt();
	else if (!strcmp(argv[1], "ioperm"))
		use_ioperm();
	else if (!strcmp(argv[1], "bpf"))
		use_bpf();
	else
		errx(2, "unknown feature '%s'", argv[1]);
	print_counter("secret_translated", secret_translated);
	return 0;
}
