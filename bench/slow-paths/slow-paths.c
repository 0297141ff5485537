// SPDX-License-Identifier: GPL-2.0
/*
 * slow-paths alone OPERATION MICROSECONDS: time OPERATION on CPU 0.
 * slow-paths beside OPERATION MICROSECONDS: time a system call on CPU 0, while a
 * neighbor process repeats OPERATION on CPU 1.
 */
#define _GNU_SOURCE
#include <asm/ldt.h>
#include <asm/vsyscall.h>
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../guest/operation.h"

#define PAGE_SIZE	4096
#define WRITE_LDT	0x11
/* LDT entry 0, with RPL 3. */
#define LDT_SELECTOR	7
/* One load is shorter than the clock's resolution. */
#define LDT_LOAD_COUNT	100
/* EPTI starts write-tracking at most one LDT in 50 ms, and the previous row may have used one. */
#define LDT_DELAY_US	60000

#define VSYSCALL_TIME	(VSYSCALL_ADDR + 1024 * __NR_vtime)
/* The start of the kernel's text, without KASLR. */
#define KERNEL_ADDRESS	0xffffffff81000000UL
#define LOAD_LENGTH	2

#define MAX_KCORE_SEGMENTS	64

static _Alignas(PAGE_SIZE) char page[PAGE_SIZE];
static int kcore_fd, request_pipe[2], response_pipe[2];
static off_t entry_page_offset;
static volatile sig_atomic_t has_faulted;

static void create_ldt(void)
{
	struct user_desc data_segment = { .limit = 0xfffff, .limit_in_pages = 1, .seg_32bit = 1 };

	usleep(LDT_DELAY_US);
	expect_result(syscall(SYS_modify_ldt, WRITE_LDT, &data_segment, sizeof(data_segment)), 0,
		      "modify_ldt");
}

static void load_ldt_segments(void)
{
	for (int i = 0; i < LDT_LOAD_COUNT; i++)
		asm volatile("mov %0, %%es" : : "r"(LDT_SELECTOR));
}

static void discard_page(void)
{
	check_result(madvise(page, PAGE_SIZE, MADV_DONTNEED), "madvise");
}

static void fault_with_ldt_stack(void)
{
	asm volatile("mov %%ss, %%eax; mov %1, %%ss; movb $1, %0; mov %%eax, %%ss"
		     : "=m"(*page) : "r"(LDT_SELECTOR) : "rax");
}

static void call_vsyscall_time(void)
{
	check_result(((long (*)(long *))VSYSCALL_TIME)(NULL), "time");
}

static void skip_load(int signal, siginfo_t *info, void *context)
{
	((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += LOAD_LENGTH;
	has_faulted = info->si_addr == (void *)KERNEL_ADDRESS;
}

static void install_sigsegv_handler(void)
{
	const struct sigaction action = { .sa_sigaction = skip_load, .sa_flags = SA_SIGINFO };

	check_result(sigaction(SIGSEGV, &action, NULL), "sigaction");
}

static void load_kernel_address(void)
{
	has_faulted = false;
	asm volatile("movb (%%rdi), %%al" : : "D"(KERNEL_ADDRESS) : "rax", "memory");
	if (!has_faulted)
		errx(1, "the load from %#lx raised no SIGSEGV for that address", KERNEL_ADDRESS);
}

/* ENTRY_SYMBOL is a line of /proc/kallsyms, which is too slow to search in each run. */
static void open_entry_page(void)
{
	uint64_t address = strtoull(getenv("ENTRY_SYMBOL") ?: "", NULL, 16) & -PAGE_SIZE;
	struct {
		Elf64_Ehdr header;
		Elf64_Phdr segments[MAX_KCORE_SEGMENTS];
	} kcore;

	kcore_fd = check_result(open("/proc/kcore", O_RDONLY), "/proc/kcore");
	expect_result(read(kcore_fd, &kcore, sizeof(kcore)), sizeof(kcore), "read");
	for (int i = 0; i < kcore.header.e_phnum && i < MAX_KCORE_SEGMENTS; i++) {
		uint64_t offset = address - kcore.segments[i].p_vaddr;

		if (kcore.segments[i].p_type == PT_LOAD && offset < kcore.segments[i].p_filesz)
			entry_page_offset = kcore.segments[i].p_offset + offset;
	}
	if (!entry_page_offset)
		errx(1, "/proc/kcore has no segment for ENTRY_SYMBOL's address %#lx", address);
}

static void read_entry_page(void)
{
	expect_result(pread(kcore_fd, page, PAGE_SIZE, entry_page_offset), PAGE_SIZE, "pread");
}

static const struct operation operations[] = {
	{ "idle", do_nothing, do_nothing, do_nothing, do_nothing },
	{ "ldt-load", create_ldt, do_nothing, load_ldt_segments, do_nothing },
	{ "ldt-stack-fault", create_ldt, discard_page, fault_with_ldt_stack, do_nothing },
	{ "vsyscall-time", do_nothing, do_nothing, call_vsyscall_time, do_nothing },
	{ "kernel-address-sigsegv", install_sigsegv_handler, do_nothing, load_kernel_address,
	  do_nothing },
	{ "kcore-read", open_entry_page, do_nothing, read_entry_page, do_nothing },
};

static void bind_to_cpu(int cpu)
{
	cpu_set_t cpu_mask = {};

	CPU_SET(cpu, &cpu_mask);
	if (sched_setaffinity(0, sizeof(cpu_mask), &cpu_mask))
		err(1, "cannot set the affinity to CPU %d", cpu);
}

static void run_operation(const struct operation *operation)
{
	operation->prepare();
	operation->run_timed();
	operation->clean_up();
}

/* Runs @operation once for each request, and continuously after the request pipe is closed. */
static void run_neighbor(const struct operation *operation)
{
	char token;

	check_result(prctl(PR_SET_PDEATHSIG, SIGKILL), "prctl");
	close(request_pipe[1]);
	bind_to_cpu(1);
	operation->set_up();
	while (read(request_pipe[0], &token, 1) == 1) {
		run_operation(operation);
		expect_result(write(response_pipe[1], &token, 1), 1, "write");
	}
	for (;;)
		run_operation(operation);
}

static void request_neighbor_operation(void)
{
	char token = 0;

	expect_result(write(request_pipe[1], &token, 1), 1, "write");
	expect_result(read(response_pipe[0], &token, 1), 1, "read from the neighbor");
}

static void call_getppid(void)
{
	syscall(SYS_getppid);
}

/*
 * The cost model has one CPU, and counts the events of every vCPU. If PRICES is set,
 * the neighbor therefore runs once before each system call, outside the timed interval.
 */
static void measure_with_neighbor(const struct operation *operation, long duration_us)
{
	struct operation system_call = {
		"getppid", do_nothing, request_neighbor_operation, call_getppid, do_nothing,
	};
	pid_t neighbor_pid;

	check_result(pipe(request_pipe), "pipe");
	check_result(pipe(response_pipe), "pipe");
	neighbor_pid = check_result(fork(), "fork");
	if (!neighbor_pid)
		run_neighbor(operation);

	close(response_pipe[1]);
	request_neighbor_operation();
	if (!meter_has_prices()) {
		system_call.prepare = do_nothing;
		close(request_pipe[1]);
	}
	measure_operation(&system_call, 1, duration_us);

	if (waitpid(neighbor_pid, NULL, WNOHANG))
		errx(1, "the neighbor exited during '%s'", operation->name);
	kill(neighbor_pid, SIGKILL);
	waitpid(neighbor_pid, NULL, 0);
}

int main(int argc, char **argv)
{
	const struct operation *operation;

	if (argc != 4 || (strcmp(argv[1], "alone") && strcmp(argv[1], "beside")))
		errx(1, "usage: slow-paths alone|beside OPERATION MICROSECONDS");
	operation = find_operation(operations, ARRAY_SIZE(operations), argv[2]);

	bind_to_cpu(0);
	if (!strcmp(argv[1], "beside"))
		measure_with_neighbor(operation, atol(argv[3]));
	else
		measure_operation(operation,
				  operation->run_timed == load_ldt_segments ? LDT_LOAD_COUNT : 1,
				  atol(argv[3]));
	return 0;
}
