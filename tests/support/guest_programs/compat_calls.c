// SPDX-License-Identifier: GPL-2.0
/*
 * compat_calls vdso|int80 RUNS
 *
 * A 32-bit program that makes RUNS system calls for each line of input. On
 * Intel CPUs the vDSO enters the kernel with SYSENTER.
 */
#include <err.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

static unsigned long vdso_entry;

static long call_getppid_by_vdso(void)
{
	long result = SYS_getppid;

	asm volatile("call *%1" : "+a"(result) : "r"(vdso_entry) : "memory");
	return result;
}

static long call_getppid_by_int80(void)
{
	long result = SYS_getppid;

	asm volatile("int $0x80" : "+a"(result) : : "memory");
	return result;
}

int main(int argc, char **argv)
{
	long parent_pid = getppid();
	bool use_vdso;
	char line[16];
	int run_count;

	if (argc != 3 || (strcmp(argv[1], "vdso") && strcmp(argv[1], "int80")))
		errx(2, "usage: compat_calls vdso|int80 RUNS");
	use_vdso = !strcmp(argv[1], "vdso");
	run_count = atoi(argv[2]);
	vdso_entry = getauxval(AT_SYSINFO);

	while (fgets(line, sizeof(line), stdin)) {
		for (int run_index = 0; run_index < run_count; run_index++)
			if ((use_vdso ? call_getppid_by_vdso() : call_getppid_by_int80()) !=
			    parent_pid)
				errx(1, "getppid() did not return %ld", parent_pid);
		printf("runs %d\n", run_count);
		fflush(stdout);
	}
	return 0;
}
