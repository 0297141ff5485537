// SPDX-License-Identifier: GPL-2.0
/*
 * The prediction of KVM's verdict from one sample of a vCPU.  This calls the checks in the
 * order of eptI/detect.c, for the Meltdown policies "auto" and "require" and the MDS policy
 * "auto".
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "addresses.h"
#include "kpti.h"
#include "syscall_search.h"
#include "verdict.h"
#include "verw.h"

struct survey {
	int host_features;
	enum kvm_epti_policy policy;

	/* Whether the code that is reachable from the IDT has a CR3 load. */
	bool gates_load_cr3;

	/* The sample's snapshot, with one candidate for LSTAR. */
	struct epti_snapshot snapshot;
	u64 entry_point;

	u64 pml4[EPTI_TABLE_ENTRIES];
	struct epti_scan scan;
	struct epti_verw_search verw_search;
	struct sample sample;
};

/* The host's part of a verdict is set first, and takes precedence. */
static void set_finding(struct epti_survey_finding *finding, enum kvm_epti_state state,
			enum kvm_epti_reason reason)
{
	if (finding->state == KVM_EPTI_STATE_UNKNOWN)
		*finding = (struct epti_survey_finding){ state, reason };
}

static void set_meltdown_off(struct epti_survey_verdict *verdict, enum kvm_epti_policy policy,
			     enum kvm_epti_reason reason)
{
	set_finding(&verdict->meltdown, epti_get_meltdown_off_state(policy, reason), reason);
}

static void set_mds_off(struct epti_survey_verdict *verdict, enum kvm_epti_reason reason)
{
	set_finding(&verdict->mds, epti_get_mds_off_state(reason), reason);
}

static enum kvm_epti_reason get_reject_reason(struct survey *survey)
{
	return epti_snapshot_check_mode(&survey->snapshot) ?:
	       epti_snapshot_check_layout(&survey->snapshot, survey->pml4);
}

static void scan_entry_code(struct survey *survey, const struct epti_addr_space *space,
			    bool all_gates)
{
	memset(&survey->scan, 0, sizeof(survey->scan));
	epti_scan_add(&survey->scan, survey->snapshot.syscall_entry);
	epti_add_gate_handlers(&survey->scan, survey->sample.gates, survey->sample.gate_count,
			       all_gates);
	epti_scan_run(&survey->scan, space);
}

static struct epti_addr_space get_kernel_space(const struct survey *survey)
{
	return epti_get_kernel_space(&survey->snapshot.space, survey->entry_point);
}

static bool calls_verw(struct survey *survey)
{
	struct epti_addr_space space = get_kernel_space(survey);

	return epti_find_verw(&survey->verw_search, &space, survey->entry_point);
}

static bool clears_buffers(struct survey *survey)
{
	enum epti_site_clearing sites = epti_check_site_clearing(&survey->scan);

	return sites == EPTI_SITES_LACK_VERW ? calls_verw(survey) : sites == EPTI_ALL_RETURNS_CLEAR;
}

static bool is_l3_entry_free(const struct epti_addr_space *space, unsigned int index)
{
	struct epti_walk walk;

	epti_walk(space, EPTI_TOP_L3_ADDRESS(index), &walk);
	return walk.depth == 2 && !(walk.entry[1] & EPTI_PTE_PRESENT) &&
	       epti_is_writable(walk.entry[0]) && !(walk.entry[0] & EPTI_PTE_NX);
}

static bool can_map_stubs(const struct survey *survey)
{
	return survey->sample.has_nx &&
	       is_l3_entry_free(&survey->snapshot.space, EPTI_LINUX_CODE_ENTRY) &&
	       is_l3_entry_free(&survey->snapshot.space, EPTI_LINUX_ALIAS_ENTRY);
}

/* Assemble the jump and the stub of @site, and discard them. */
static bool can_patch_site(const struct epti_site *site, bool only_clears)
{
	u64 stub_address = epti_get_exit_stub_page(EPTI_EXIT_STUBS, site->address);
	u8 code[EPTI_EXIT_STUB_SIZE];
	struct epti_stub stub;

	return site->address % EPTI_PAGE_SIZE <= EPTI_PAGE_SIZE - EPTI_JUMP_LENGTH &&
	       epti_build_jump(code, site->address, stub_address) &&
	       (only_clears ? epti_build_clearing_exit(&stub, code, stub_address, site) :
			      epti_build_exit(&stub, code, stub_address, site, 0));
}

/* The result of epti_start_clearing(). */
static bool can_add_verw(struct survey *survey)
{
	struct epti_addr_space space = get_kernel_space(survey);
	const struct epti_scan *scan = &survey->scan;

	scan_entry_code(survey, &space, true);
	for (unsigned int i = 0; i < scan->nr_sites; i++) {
		if (!scan->sites[i].verw && !can_patch_site(&scan->sites[i], true))
			return false;
	}
	return epti_sites_cover_returns(scan) && can_map_stubs(survey);
}

/* Why a guest in the views would be "protected-slow", or KVM_EPTI_REASON_NONE. */
static enum kvm_epti_reason get_slow_reason(const struct survey *survey)
{
	const struct epti_scan *scan = &survey->scan;
	unsigned int patched_returns = 0;

	if (scan->switches_cr3 &&
	    !epti_skips_cr3_loads(&survey->snapshot.space, survey->entry_point, scan))
		return KVM_EPTI_REASON_GUEST_SWITCHES_CR3;

	for (unsigned int i = 0; i < scan->nr_sites; i++) {
		if (can_patch_site(&scan->sites[i], false))
			patched_returns |= BIT(scan->sites[i].kind);
	}
	if (!patched_returns || !can_map_stubs(survey))
		return KVM_EPTI_REASON_UNFAMILIAR_KERNEL;
	if (scan->returns & ~patched_returns & EPTI_REQUIRED_RETURNS)
		return scan->switches_cr3 ? KVM_EPTI_REASON_GUEST_SWITCHES_CR3 :
					    KVM_EPTI_REASON_UNFAMILIAR_KERNEL;
	return survey->host_features & KVM_EPTI_HOST_NESTED ? KVM_EPTI_REASON_NESTED_HOST :
							      KVM_EPTI_REASON_NONE;
}

/* The result of revalidate_active(). */
static void predict_supported(struct survey *survey, enum epti_kpti kpti,
			      struct epti_survey_verdict *verdict)
{
	bool needs_meltdown = verdict->meltdown.state == KVM_EPTI_STATE_UNKNOWN;
	bool needs_mds = verdict->mds.state == KVM_EPTI_STATE_UNKNOWN;
	enum kvm_epti_reason reason;
	enum kvm_epti_state state;
	bool has_kpti;

	scan_entry_code(survey, &survey->snapshot.space, false);
	has_kpti = survey->scan.switches_cr3 && kpti == EPTI_KPTI_ON;

	if (needs_mds && (has_kpti || !needs_meltdown) && clears_buffers(survey))
		set_mds_off(verdict, KVM_EPTI_REASON_GUEST_CLEARS);
	else if (needs_mds && has_kpti && !can_add_verw(survey))
		set_mds_off(verdict, KVM_EPTI_REASON_GUEST_KPTI);

	if (has_kpti)
		set_meltdown_off(verdict, survey->policy, KVM_EPTI_REASON_GUEST_KPTI);

	reason = has_kpti ? KVM_EPTI_REASON_NONE : get_slow_reason(survey);
	state = reason ? KVM_EPTI_STATE_PROTECTED_SLOW : KVM_EPTI_STATE_PROTECTED;
	set_finding(&verdict->meltdown, state, reason);
	set_finding(&verdict->mds, state, reason);
}

/* The result of revalidate_probing(). */
static void predict_unsupported(struct survey *survey, enum kvm_epti_reason reject_reason,
				bool has_kpti, struct epti_survey_verdict *verdict)
{
	enum kvm_epti_reason reason = has_kpti ? KVM_EPTI_REASON_GUEST_KPTI : reject_reason;

	set_meltdown_off(verdict, survey->policy, reason);
	if (has_kpti && calls_verw(survey))
		reason = KVM_EPTI_REASON_GUEST_CLEARS;
	set_mds_off(verdict, reason);
}

/*
 * Change a snapshot in kernel mode to that of a process, since an idle guest is rarely in
 * user mode.  Without a CR3 load in the entry code, a process uses the same page tables.
 * After an unconditional load, Linux has its tables beside the kernel's.  A conditional load
 * depends on a variable, and the second set of tables may exist and be unused.
 */
static bool infer_process(struct survey *survey)
{
	struct epti_snapshot *snapshot = &survey->snapshot;
	enum epti_cr3_load load = epti_find_cr3_load(&snapshot->space, survey->entry_point);
	enum kvm_epti_reason kernel_mode_reason = get_reject_reason(survey);

	if (load == EPTI_CR3_LOAD_CONDITIONAL)
		return false;

	if (load == EPTI_CR3_LOAD_ALWAYS) {
		snapshot->space.cr3 = epti_linux_get_user_cr3(snapshot->space.cr3);
		if (get_kernel_space(survey).cr3 == snapshot->space.cr3 ||
		    epti_probe_kpti(&snapshot->space, survey->entry_point) != EPTI_KPTI_ON)
			return false;
	}

	/* A failure of a check that applies only in user mode may be temporary in kernel mode. */
	snapshot->user_mode = true;
	snapshot->in_hypervisor = false;
	return get_reject_reason(survey) == kernel_mode_reason;
}

/* Whether the guest may have another entry point than the assumed one, with another result. */
static bool is_entry_point_doubtful(const struct survey *survey, enum kvm_epti_reason reject_reason,
				    enum epti_kpti kpti)
{
	const struct epti_snapshot *snapshot = &survey->snapshot;

	if (!epti_in_long_mode(&snapshot->space))
		return false;
	if (!snapshot->syscall_entry &&
	    (!reject_reason || (survey->gates_load_cr3 && kpti == EPTI_KPTI_OFF)))
		return true;

	/* Some entry code must switch from page tables that lack the kernel's data. */
	return kpti == EPTI_KPTI_OFF && reject_reason != KVM_EPTI_REASON_KERNEL_ON_USER_PAGES &&
	       !epti_maps_kernel_data(&snapshot->space, survey->entry_point);
}

/* Complete @verdict on the assumption that LSTAR is @syscall_entry, which is 0 if unknown. */
static enum epti_survey_result predict_with_entry(struct survey *survey, u64 syscall_entry,
						  struct epti_survey_verdict *verdict)
{
	bool long_mode = epti_in_long_mode(&survey->sample.snapshot.space);
	struct epti_snapshot *snapshot = &survey->snapshot;
	enum kvm_epti_reason reject_reason;
	enum epti_kpti kpti;

	*snapshot = survey->sample.snapshot;
	snapshot->syscall_entry = syscall_entry;
	survey->entry_point = epti_snapshot_get_entry_point(snapshot);

	/* In long mode, only LSTAR may distinguish a kernel from firmware. */
	if (!epti_shows_os(snapshot->user_mode, long_mode, syscall_entry, snapshot->tss_base))
		return long_mode ? EPTI_SURVEY_NO_SYSCALL_HANDLER : EPTI_SURVEY_NO_OS;
	if (!snapshot->user_mode && !infer_process(survey))
		return EPTI_SURVEY_NEEDS_PROCESS;

	reject_reason = get_reject_reason(survey);
	kpti = epti_probe_kpti(&snapshot->space, survey->entry_point);
	if (is_entry_point_doubtful(survey, reject_reason, kpti))
		return EPTI_SURVEY_NO_SYSCALL_HANDLER;
	if (reject_reason && kpti == EPTI_KPTI_UNCONFIRMED)
		return EPTI_SURVEY_NEEDS_PROCESS;

	if (reject_reason)
		predict_unsupported(survey, reject_reason, kpti == EPTI_KPTI_ON, verdict);
	else
		predict_supported(survey, kpti, verdict);
	return EPTI_SURVEY_PREDICTED;
}

/*
 * A kernel may have one SYSCALL handler for KPTI and one without.  Keep those that agree
 * with the interrupt handlers on whether to load CR3.
 */
static void find_candidates(struct survey *survey, struct candidates *candidates)
{
	const struct epti_addr_space *space = &survey->sample.snapshot.space;
	struct candidates handlers = {};

	scan_entry_code(survey, space, false);
	survey->gates_load_cr3 = survey->scan.nr_cr3_loads;

	find_syscall_handlers(&survey->sample, &handlers);
	if (handlers.count == MAX_CANDIDATES)
		return;

	for (unsigned int i = 0; i < handlers.count; i++) {
		bool loads_cr3 = epti_find_cr3_load(space, handlers.addresses[i]);

		if (loads_cr3 == survey->gates_load_cr3)
			candidates->addresses[candidates->count++] = handlers.addresses[i];
	}
}

/* Every candidate for LSTAR must give the same verdict. */
static enum epti_survey_result predict_guest(struct survey *survey,
					     struct epti_survey_verdict *verdict)
{
	struct epti_survey_verdict first_verdict = *verdict;
	struct candidates candidates = {};
	enum epti_survey_result result;

	if (epti_in_long_mode(&survey->sample.snapshot.space))
		find_candidates(survey, &candidates);

	result = predict_with_entry(survey, candidates.addresses[0], &first_verdict);
	for (unsigned int i = 1; i < candidates.count && result == EPTI_SURVEY_PREDICTED; i++) {
		struct epti_survey_verdict other_verdict = *verdict;

		result = predict_with_entry(survey, candidates.addresses[i], &other_verdict);
		if (result == EPTI_SURVEY_PREDICTED &&
		    memcmp(&other_verdict, &first_verdict, sizeof(first_verdict)))
			result = EPTI_SURVEY_NO_SYSCALL_HANDLER;
	}

	if (result == EPTI_SURVEY_PREDICTED)
		*verdict = first_verdict;
	return result;
}

/* Returns whether the host alone determines both findings. */
static bool predict_host(int host_features, enum kvm_epti_policy policy,
			 struct epti_survey_verdict *verdict)
{
	bool supported = host_features & KVM_EPTI_HOST_SUPPORTED;
	enum kvm_epti_reason meltdown_reason, mds_reason;

	meltdown_reason = epti_get_meltdown_off_reason(policy, host_features, supported);
	mds_reason = epti_get_mds_off_reason(policy, KVM_EPTI_MDS_AUTO, host_features, supported);

	*verdict = (struct epti_survey_verdict){};
	if (meltdown_reason)
		set_meltdown_off(verdict, policy, meltdown_reason);
	if (mds_reason)
		set_mds_off(verdict, mds_reason);
	return meltdown_reason && mds_reason;
}

/**
 * epti_survey_get_version() - Get the version of the library's interface
 *
 * Return: EPTI_SURVEY_VERSION.
 */
int epti_survey_get_version(void)
{
	return EPTI_SURVEY_VERSION;
}

/**
 * epti_survey_predict() - Predict KVM's verdict for a guest
 * @host_features: the KVM_EPTI_HOST_* bits of the host
 * @meltdown_policy: KVM_EPTI_POLICY_AUTO or KVM_EPTI_POLICY_REQUIRE
 * @registers: a sample of one vCPU, or NULL
 * @read_page: reads guest memory, which is untrusted and may be changing
 * @verdict: receives the findings; one that is undetermined has KVM_EPTI_STATE_UNKNOWN
 *
 * Context: Thread-safe.
 * Return: An enum epti_survey_result, -EINVAL or -ENOMEM.
 */
int epti_survey_predict(u32 host_features, u32 meltdown_policy,
			const struct epti_survey_registers *registers,
			epti_survey_read_page_t *read_page, struct epti_survey_verdict *verdict)
{
	enum epti_survey_result result;
	struct survey *survey;

	if (meltdown_policy != KVM_EPTI_POLICY_AUTO && meltdown_policy != KVM_EPTI_POLICY_REQUIRE)
		return -EINVAL;
	if (predict_host(host_features, meltdown_policy, verdict))
		return EPTI_SURVEY_PREDICTED;
	if (!registers)
		return EPTI_SURVEY_NEEDS_PROCESS;

	survey = calloc(1, sizeof(*survey));
	if (!survey)
		return -ENOMEM;

	survey->host_features = host_features;
	survey->policy = meltdown_policy;
	result = load_sample(&survey->sample, registers, read_page) ?:
		 predict_guest(survey, verdict);
	free(survey);
	return result;
}
