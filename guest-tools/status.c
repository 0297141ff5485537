// SPDX-License-Identifier: GPL-2.0
/* Reports the verdicts. Nothing is cached, because the guest can migrate between runs. */
#include <stdio.h>
#include <string.h>

#include "names.h"
#include "tool.h"

#define VULNERABILITIES_DIR	"/sys/devices/system/cpu/vulnerabilities/"

/* A newer host can return values that are not in @table. */
#define LOOKUP_NAME(table, number) \
	((number) < ARRAY_SIZE(table) && (table)[number] ? (table)[number] : "unknown")

struct verdict {
	enum kvm_epti_state state;
	const char *reason;
	const char *policy;	/* NULL if the host does not implement EPTI's CPUID leaf */
	bool from_host, offload;
};

static const struct limitation {
	const char *code, *text;
} limitations[] = {
	{ "spectre", "Spectre" },
	{ "l1tf", "L1TF inside the guest" },
	{ "mds-siblings", "MDS between sibling threads, which KVM's verdict excludes" },
};

/* Reads the first line of @path into @line, or "" if the kernel has no such file. */
static void read_sysfs(const char *path, char *line, int line_size)
{
	FILE *file = fopen(path, "r");

	if (!file || !fgets(line, line_size, file))
		*line = '\0';
	if (file)
		fclose(file);
}

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

static struct verdict get_guest_verdict(const char *path, enum kvm_epti_reason mitigation_reason)
{
	char line[256];

	read_sysfs(path, line, sizeof(line));

	if (starts_with(line, "Not affected"))
		return (struct verdict){ .state = KVM_EPTI_STATE_NOT_NEEDED,
					 .reason = reason_names[KVM_EPTI_REASON_CPU_NOT_AFFECTED] };
	if (starts_with(line, "Mitigation") && strstr(line, "SMT vulnerable"))
		return (struct verdict){ .state = KVM_EPTI_STATE_EXPOSED, .reason = "shared-siblings" };
	if (starts_with(line, "Mitigation"))
		return (struct verdict){ .state = KVM_EPTI_STATE_NOT_NEEDED,
					 .reason = reason_names[mitigation_reason] };
	if (starts_with(line, "Vulnerable"))
		return (struct verdict){ .state = KVM_EPTI_STATE_EXPOSED, .reason = "no-epti" };
	return (struct verdict){ .state = KVM_EPTI_STATE_UNKNOWN, .reason = "no-epti" };
}

static enum exit_status get_exit_status(const struct verdict *verdict)
{
	switch (verdict->state) {
	case KVM_EPTI_STATE_PROTECTED:
	case KVM_EPTI_STATE_PROTECTED_SLOW:
	case KVM_EPTI_STATE_NOT_NEEDED:
		return STATUS_SAFE;
	case KVM_EPTI_STATE_EXPOSED:
		return STATUS_EXPOSED;
	default:
		return STATUS_UNKNOWN;
	}
}

/*
 * Merges the host's verdict in @cpuid_value into the guest's @verdict. The host's
 * verdict takes precedence: it describes the current CPU, and the guest's verdict only
 * the boot CPU. The exception is a guest verdict with @mitigation_reason, because the
 * host may not have detected the guest's mitigation if EPTI is inactive.
 */
static void merge_host_verdict(struct verdict *verdict, uint32_t cpuid_value, const char *policy,
			       enum kvm_epti_reason mitigation_reason)
{
	uint8_t state = cpuid_value >> 8, reason = cpuid_value >> 16;
	struct verdict host_verdict = {
		.state = state, .reason = LOOKUP_NAME(reason_names, reason),
		.policy = policy, .from_host = true,
	};

	if (verdict->reason == reason_names[mitigation_reason] &&
	    get_exit_status(&host_verdict) != STATUS_SAFE &&
	    reason != KVM_EPTI_REASON_NO_MICROCODE)
		verdict->policy = policy;
	else
		*verdict = host_verdict;
	verdict->offload = cpuid_value & KVM_EPTI_CPUID_OFFLOAD;
}

static const char *format_boolean(bool value)
{
	return value ? "true" : "false";
}

static void print_verdict_json(const char *key, const struct verdict *verdict)
{
	printf("\"%s\": {\"state\": \"%s\", \"reason\": \"%s\", \"source\": \"%s\", ", key,
	       LOOKUP_NAME(state_names, verdict->state), verdict->reason,
	       verdict->from_host ? "host" : "guest");
	printf("\"offload\": %s, \"policy\": ", format_boolean(verdict->offload));
	if (verdict->policy)
		printf("\"%s\"}, ", verdict->policy);
	else
		printf("null}, ");
}

static void print_json_report(const struct verdict *meltdown, const struct verdict *mds,
			      uint32_t host_flags)
{
	printf(JSON_START);
	print_verdict_json("meltdown", meltdown);
	print_verdict_json("mds", mds);
	printf("\"exemptions_allowed\": %s, \"exempt\": %s, ",
	       format_boolean(host_flags & KVM_EPTI_CPUID_MAY_EXEMPT),
	       format_boolean(host_flags & KVM_EPTI_CPUID_IS_EXEMPT));
	printf("\"not_covered\": [");
	for (size_t i = 0; i < ARRAY_SIZE(limitations); i++)
		printf("%s\"%s\"", i ? ", " : "", limitations[i].code);
	puts("]}");
}

static void print_verdict_text(const char *title, const struct verdict *verdict)
{
	printf("%-10s%s", title, LOOKUP_NAME(state_names, verdict->state));
	if (verdict->reason != reason_names[KVM_EPTI_REASON_NONE])
		printf(" (%s)", verdict->reason);
	printf(", by %s", verdict->from_host ? "the host" : "this kernel's own report");
	if (verdict->policy)
		printf("; the host's policy is %s", verdict->policy);
	putchar('\n');
}

static void print_text_report(const struct verdict *meltdown, const struct verdict *mds,
			      uint32_t host_flags)
{
	print_verdict_text("Meltdown:", meltdown);
	print_verdict_text("MDS:", mds);
	if (!meltdown->policy)
		puts("\nThe host has no EPTI, or does not apply it to this guest.");
	if (meltdown->offload || mds->offload)
		puts("\nThe host has offloaded this kernel's mitigation: sysfs says \"Not affected\", but the CPU is.");
	if (meltdown->offload)
		puts("Linux therefore also omits L1TF's limits on swap and on PROT_NONE device mappings,\n"
		     "and, with SMAP but no FSGSBASE, its fences after SWAPGS.");
	if (host_flags & KVM_EPTI_CPUID_IS_EXEMPT)
		puts("\nThis process is exempt, so it can read the kernel's memory.");
	else if (host_flags & KVM_EPTI_CPUID_MAY_EXEMPT)
		puts("\nRoot may exempt processes, which can then read the kernel's memory.");
	puts("\nEPTI does not cover:");
	for (size_t i = 0; i < ARRAY_SIZE(limitations); i++)
		printf("  %s\n", limitations[i].text);
}

enum exit_status run_status(const struct options *options)
{
	struct verdict meltdown = get_guest_verdict(VULNERABILITIES_DIR "meltdown",
						    KVM_EPTI_REASON_GUEST_KPTI);
	struct verdict mds = get_guest_verdict(VULNERABILITIES_DIR "mds",
					       KVM_EPTI_REASON_GUEST_CLEARS);
	struct host_status host;

	if (read_host_status(&host)) {
		merge_host_verdict(&meltdown, host.meltdown,
				   LOOKUP_NAME(meltdown_policy_names, host.meltdown & 0xff),
				   KVM_EPTI_REASON_GUEST_KPTI);
		merge_host_verdict(&mds, host.mds, LOOKUP_NAME(mds_policy_names, host.mds & 0xff),
				   KVM_EPTI_REASON_GUEST_CLEARS);
	}

	if (options->json)
		print_json_report(&meltdown, &mds, host.meltdown);
	else
		print_text_report(&meltdown, &mds, host.meltdown);

	if (get_exit_status(&meltdown) == STATUS_EXPOSED || get_exit_status(&mds) == STATUS_EXPOSED)
		return STATUS_EXPOSED;
	return get_exit_status(&meltdown) == STATUS_SAFE ? get_exit_status(&mds) : STATUS_UNKNOWN;
}
