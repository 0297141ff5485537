// SPDX-License-Identifier: GPL-2.0
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tool.h"

/* Lower bound of the Linux kernel image, with and without KASLR. */
#define KERNEL_IMAGE_BASE	0xffffffff80000000UL

#define MIN_SAMPLE_COUNT	10
#define MAX_SAMPLE_COUNT	10000000

static const char usage[] =
	"usage: epti-guest status [--json]\n"
	"       epti-guest selftest [--json] [--timing] [--control-only] [ADDRESS]\n"
	"       epti-guest cost|tlb [--json] [--samples N]\n"
	"       epti-guest run --exempt [--user NAME] -- COMMAND...\n"
	"\n"
	"status    shows whether this guest is protected from Meltdown and MDS\n"
	"selftest  checks whether this process can read the kernel's version banner\n"
	"cost      times system calls\n"
	"tlb       checks whether this process's TLB entries persist across a system call\n"
	"run       runs COMMAND at native speed, and able to read the kernel's memory\n"
	"\n"
	"  ADDRESS         of linux_proc_banner, in hexadecimal; default: from /proc/kallsyms\n"
	"  --timing        use cache timing even in EPTI's emulator\n"
	"  --control-only  run only the control, on this process's own memory\n"
	"  --samples N     per measurement; default: 200000 for cost, 10000 for tlb\n"
	"  --user NAME     run COMMAND as this user of /etc/passwd\n"
	"\n"
	"Exit status: 0 safe, 1 error, 2 exposed, 3 unknown or inconclusive.\n"
	"For run: that of COMMAND, 125 after an error, or 126 or 127 if it cannot be executed.\n";

static uint64_t parse_address(const char *text)
{
	uint64_t address;
	char *parse_end;

	errno = 0;
	address = strtoull(text, &parse_end, 16);
	if (errno || *parse_end || strchr(text, '-') || address < KERNEL_IMAGE_BASE)
		errx(STATUS_ERROR, "ADDRESS must be hexadecimal, and at least %lx, not '%s'",
		     KERNEL_IMAGE_BASE, text);
	return address;
}

static long parse_sample_count(const char *text)
{
	char *parse_end;
	long sample_count = strtol(text, &parse_end, 10);

	if (*parse_end || sample_count < MIN_SAMPLE_COUNT || sample_count > MAX_SAMPLE_COUNT)
		errx(STATUS_ERROR, "--samples must be from %d to %d, not '%s'",
		     MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT, text);
	return sample_count;
}

static enum exit_status run_command(int argc, char **argv)
{
	static const struct option long_options[] = {
		{ "json", no_argument, NULL, 'j' },
		{ "timing", no_argument, NULL, 't' },
		{ "control-only", no_argument, NULL, 'c' },
		{ "samples", required_argument, NULL, 's' },
		{ "help", no_argument, NULL, 'h' },
		{}
	};
	struct options options = {};
	int option, argument_count;

	while ((option = getopt_long(argc, argv, "h", long_options, NULL)) != -1) {
		switch (option) {
		case 'j':
			options.json = true;
			break;
		case 't':
			options.force_timing = true;
			break;
		case 'c':
			options.control_only = true;
			break;
		case 's':
			options.sample_count = parse_sample_count(optarg);
			break;
		case 'h':
			fputs(usage, stdout);
			return STATUS_SAFE;
		default:
			errx(STATUS_ERROR, "see --help");
		}
	}

	argument_count = argc - optind;
	if (argument_count == 1 && !options.force_timing && !options.control_only) {
		if (!strcmp(argv[optind], "status") && !options.sample_count)
			return run_status(&options);
		if (!strcmp(argv[optind], "cost"))
			return run_cost(&options);
		if (!strcmp(argv[optind], "tlb"))
			return run_tlb(&options);
	}

	if ((argument_count == 1 || argument_count == 2) && !strcmp(argv[optind], "selftest") &&
	    !options.sample_count) {
		if (argument_count == 2)
			options.address = parse_address(argv[optind + 1]);
		return run_selftest(&options);
	}

	fputs(usage, stderr);
	return STATUS_ERROR;
}

int main(int argc, char **argv)
{
	enum exit_status exit_status;

	if (argc > 1 && !strcmp(argv[1], "run"))
		execute_exempt_command(argc - 1, argv + 1);

	exit_status = run_command(argc, argv);
	if (fflush(stdout) || ferror(stdout))
		err(STATUS_ERROR, "cannot write to standard output");
	return exit_status;
}
