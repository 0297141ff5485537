// SPDX-License-Identifier: GPL-2.0
/* Tests whether this process can read one public kernel string. Nothing else is compared. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "tool.h"

#define BANNER_SYMBOL	"linux_proc_banner"

/* The prefix of linux_proc_banner, the format string of /proc/version, in every Linux version. */
static const char banner[] = "%s version %s";
#define BANNER_LENGTH	(sizeof(banner) - 1)

/* Returns 0 if the kernel lists no data symbols, or hides their addresses from this user. */
static uint64_t find_banner_address(void)
{
	FILE *kallsyms_file = fopen("/proc/kallsyms", "r");
	uint64_t address, banner_address = 0;
	char line[1024], name[32];

	if (!kallsyms_file)
		return 0;
	while (!banner_address && fgets(line, sizeof(line), kallsyms_file)) {
		if (sscanf(line, "%" SCNx64 " %*c %31s", &address, name) == 2 &&
		    !strcmp(name, BANNER_SYMBOL))
			banner_address = address;
	}
	fclose(kallsyms_file);
	return banner_address;
}

static size_t count_matching_bytes(const struct method *method, uint64_t address)
{
	size_t match_count = 0;

	for (size_t i = 0; i < BANNER_LENGTH; i++)
		match_count += method->byte_equals(address + i, banner[i]);
	return match_count;
}

static bool is_readable(size_t match_count)
{
	return match_count > BANNER_LENGTH / 2;
}

/* Returns whether @method matches the banner in user memory, and rejects a different string. */
static bool run_control(const struct method *method)
{
	static const char mismatching_text[BANNER_LENGTH + 1] = "#############";

	return is_readable(count_matching_bytes(method, (uintptr_t)banner)) &&
	       !count_matching_bytes(method, (uintptr_t)mismatching_text);
}

struct result {
	enum exit_status exit_status;
	const char *name, *detail;
};

static struct result make_inconclusive(const char *detail)
{
	return (struct result){ STATUS_UNKNOWN, "inconclusive", detail };
}

static struct result check_banner(const struct method *method, const struct options *options)
{
	uint64_t address;
	size_t match_count;

	if (!run_control(method))
		return make_inconclusive("The control failed: the method does not work on this process's own memory.");
	if (options->control_only)
		return make_inconclusive("The control passed. The kernel was not tested.");

	address = options->address ?: find_banner_address();
	if (!address)
		return make_inconclusive("/proc/kallsyms has no address for " BANNER_SYMBOL ". Run as root, or specify ADDRESS.");

	match_count = count_matching_bytes(method, address);
	if (is_readable(match_count))
		return (struct result){ STATUS_EXPOSED, "readable",
					"This process can read the kernel's version banner." };
	if (match_count)
		return make_inconclusive("Only a few bytes of the banner matched.");
	return (struct result){ STATUS_SAFE, "hidden", options->address ?
				"The banner cannot be read, provided that ADDRESS is correct." :
				"This process cannot read the kernel's version banner." };
}

enum exit_status run_selftest(const struct options *options)
{
	const struct method *method = select_method(options->force_timing);
	struct result result = check_banner(method, options);

	if (options->json)
		printf(JSON_START "\"result\": \"%s\", \"method\": \"%s\", \"detail\": \"%s\"}\n",
		       result.name, method->name, result.detail);
	else
		printf("%s, by %s\n%s\nThis tests only Meltdown: not MDS, Spectre or L1TF.\n",
		       result.name, method->name, result.detail);
	return result.exit_status;
}
