// SPDX-License-Identifier: GPL-2.0
/*
 * Detection and periodic revalidation of the guest: whether EPTI supports it, whether
 * it needs protection, and when to enable the fast path.
 */
#include "epti.h"
#include "audit.h"
#include "clearing.h"
#include "detect.h"
#include "entries.h"
#include "fast_path.h"
#include "guest.h"
#include "invalidate.h"
#include "kpti.h"
#include "ldt.h"
#include "lock.h"
#include "offload.h"
#include "snapshot.h"
#include "state.h"
#include "status.h"
#include "tracking.h"
#include "trampolines.h"
#include "vm.h"
#include "walk_deps.h"
#include "window.h"

#define REVALIDATE_INTERVAL	HZ
#define MIN_FAST_PATH_DELAY	DIV_ROUND_UP(HZ, 100)
#define MAX_FAST_PATH_DELAY	(4 * HZ)

/* After this many trap-path returns, the fast path of a migrated guest is enabled at once. */
#define SLOW_RETURN_THRESHOLD		32

/**
 * epti_check_kernel_fetch() - Deactivate a probing VM whose kernel runs from a user
 *	page
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 *
 * Call before an exec grant for @va.  User code could run on such a page without a VM
 * exit, so probing continues only if the guest is likely to have KPTI.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_check_kernel_fetch(struct kvm_vcpu *vcpu, u64 va)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_walk walk;

	lockdep_assert_held(&vm->lock);

	if (vm->state.phase == EPTI_PROBING && epti_runs_os(vcpu) && epti_walk(&space, va, &walk) &&
	    walk.user && !epti_entry_loads_cr3(vcpu))
		epti_deactivate(vm, vm->state.reject_reason);
}

static bool has_guest_mitigation(struct epti_vm *vm)
{
	enum kvm_epti_reason reason = READ_ONCE(vm->status.reason);

	return reason == KVM_EPTI_REASON_GUEST_KPTI || reason == KVM_EPTI_REASON_GUEST_CLEARS;
}

/**
 * epti_record_paging() - Request a restart if a guest with its own mitigation disables
 *	paging
 * @vcpu: the vCPU
 *
 * @vcpu must be outside the views.  A 32-bit kernel that replaces the current one does
 * not write LSTAR.
 *
 * Context: @vcpu must be loaded.
 */
void epti_record_paging(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	bool had_paging = epti->detection.had_paging;

	epti->detection.had_paging = is_paging(vcpu) || is_smm(vcpu);
	if (had_paging && !epti->detection.had_paging && has_guest_mitigation(epti->vm))
		epti_request_restart(epti->vm);
}

/**
 * epti_needs_detection() - Check whether a vCPU outside the views runs an unchecked
 *	kernel
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.
 * Return: %true if epti_update_phase() has to run.
 */
bool epti_needs_detection(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	enum epti_phase phase = READ_ONCE(vm->state.phase);

	/* A 32-bit kernel can replace a 64-bit one, and does not write LSTAR. */
	if (phase == EPTI_INACTIVE || phase == EPTI_CLEARING)
		return !is_long_mode(vcpu) && has_guest_mitigation(vm) &&
		       READ_ONCE(vm->state.reject_reason) != KVM_EPTI_REASON_GUEST_32BIT &&
		       epti_runs_os(vcpu);

	if (phase == EPTI_ACTIVE && is_long_mode(vcpu) && !epti_in_user_mode(vcpu))
		return false;
	return epti_runs_os(vcpu);
}

static void detect_guest(struct kvm_vcpu *vcpu)
{
	enum kvm_epti_reason reason = epti_check_guest_mode(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	gfn_t window_gfn = epti_find_window(vm);

	if (reason || window_gfn == EPTI_NO_WINDOW) {
		epti_reject_guest(vm, reason ?: KVM_EPTI_REASON_NO_ADDRESS_SPACE);
		return;
	}

	epti_activate(vm, window_gfn);
	WRITE_ONCE(vm->detection.lstar, epti_get_lstar(vcpu));

	/* A guest that is being migrated is in its downtime, so defer the fast path. */
	if (!kvm_vcpu_has_run(vcpu)) {
		epti_set_reason(vm, KVM_EPTI_REASON_WARMING_UP);
		vm->detection.fast_path_time = jiffies + MIN_FAST_PATH_DELAY;
	}
}

/* Double @delay, unless the previous delay ended long ago, at @end_time. */
static unsigned long get_next_delay(unsigned long delay, unsigned long end_time)
{
	if (time_after(jiffies, end_time + MAX_FAST_PATH_DELAY))
		return MIN_FAST_PATH_DELAY;
	return clamp(2 * delay, MIN_FAST_PATH_DELAY, MAX_FAST_PATH_DELAY);
}

/*
 * Without its patches, EPTI_CLEARING clears no buffers, so use the trap path.  The delay
 * lets the write that discarded them complete before its page is write-tracked again.
 */
static void suspend_clearing(struct epti_vm *vm)
{
	struct epti_suspension *suspension = &vm->suspension;

	suspension->delay = get_next_delay(suspension->delay, suspension->end_time);
	suspension->end_time = jiffies + suspension->delay;

	epti_activate(vm, vm->window.base_gfn);
	epti_set_reason(vm, KVM_EPTI_REASON_LAYOUT_CHANGED);
	vm->detection.fast_path_time = suspension->end_time;
}

/**
 * epti_update_phase() - Process pending requests, and detect a new guest kernel
 * @vcpu: the vCPU
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_update_phase(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	lockdep_assert_held(&vm->lock);

	if (!epti_policy_needs_views(&vm->state.policy))
		return;

	if (epti_consume_recheck(vm))
		epti_recheck_guest_memory(vm);
	if (epti_consume_restart(vm) ||
	    (epti_has_window(vm) && !epti_window_is_free(vm, vm->window.base_gfn)))
		epti_reset_state(vm);
	if (vm->state.phase == EPTI_CLEARING && !vm->trampolines.installed)
		suspend_clearing(vm);
	if (vm->shadow.limit_reached)
		epti_zap_shadow_state(vm);

	if (epti_offloads_with_vmx(vcpu))
		epti_block_offload_with_vmx(vm);
	else if (!epti_uses_views(vcpu) && epti_needs_detection(vcpu))
		detect_guest(vcpu);
}

static bool needs_fast_path(struct epti_vm *vm)
{
	return !vm->detection.scanned || (vm->use_trampolines && !vm->trampolines.installed) ||
	       (vm->tracking.mode < vm->max_tracking_mode && !vm->tracking.ref_unsound);
}

/**
 * epti_reached_return_threshold() - Check whether a migrated guest should get the fast path early
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.
 * Return: %true if the VM is warming up and @vcpu has made SLOW_RETURN_THRESHOLD trap-path
 *	   returns.
 */
bool epti_reached_return_threshold(struct kvm_vcpu *vcpu)
{
	return READ_ONCE(to_epti_vm(vcpu)->status.reason) == KVM_EPTI_REASON_WARMING_UP &&
	       vcpu->stat.epti_slow_returns >= SLOW_RETURN_THRESHOLD;
}

static enum kvm_epti_reason try_install_trampolines(struct kvm_vcpu *vcpu, struct epti_scan *scan,
						    bool loads_cr3)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	if (!vm->use_trampolines)
		return KVM_EPTI_REASON_TRAMPOLINES_OFF;
	if (loads_cr3)
		return KVM_EPTI_REASON_GUEST_SWITCHES_CR3;
	if (!vm->trampolines.installed && !epti_install_trampolines(vcpu, scan))
		return KVM_EPTI_REASON_UNFAMILIAR_KERNEL;
	return KVM_EPTI_REASON_NONE;
}

static bool skips_cr3_loads(struct kvm_vcpu *vcpu, const struct epti_scan *scan)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);

	return !to_epti_vm(vcpu)->detection.cr3_load_ran &&
	       epti_skips_cr3_loads(&space, epti_get_entry_point(vcpu), scan);
}

/**
 * epti_handle_cr3_trap() - Use the trap path, because the entry code does load CR3
 * @vm: the VM's state
 *
 * The vCPU then executes the load in the guest's own text.
 *
 * Context: Takes vm->lock.
 */
void epti_handle_cr3_trap(struct epti_vm *vm)
{
	guard(epti_vm)(vm);

	/* Another vCPU may have discarded the patches since the VM exit. */
	if (!vm->patches.nr_cr3_traps)
		return;

	vm->detection.cr3_load_ran = true;
	epti_zap_shadow_state(vm);
	epti_set_reason(vm, KVM_EPTI_REASON_GUEST_SWITCHES_CR3);
}

/*
 * Install the trampolines and track only the reference PML4, where that is sound.
 * Entry code that loads CR3 prevents both: it may return to user mode on tables that
 * are not a copy of the kernel's.
 */
static void enable_fast_path(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_scan *scan;
	bool loads_cr3;

	/* Back off exponentially if the guest keeps invalidating or preventing the fast path. */
	vm->detection.fast_path_delay = get_next_delay(vm->detection.fast_path_delay,
						       vm->detection.fast_path_time);

	scan = kvzalloc(sizeof(*scan), GFP_KERNEL_ACCOUNT);
	if (!scan) {
		epti_record_oom(vm);
		return;
	}

	epti_add_entry_points(vcpu, scan, false);
	epti_scan_run(scan, &space);

	vm->detection.scanned = true;
	vm->detection.switches_cr3 = scan->switches_cr3;
	epti_check_guest_clearing(vcpu, scan);

	loads_cr3 = scan->switches_cr3 && !skips_cr3_loads(vcpu, scan);
	if (!loads_cr3)
		epti_try_ref_tracking(vcpu);
	else if (!epti_traps_cr3(vm))
		epti_start_tracking(vm);
	epti_set_reason(vm, try_install_trampolines(vcpu, scan, loads_cr3));
	vm->detection.fast_path_time = jiffies + vm->detection.fast_path_delay;
	kvfree(scan);
}

static bool needs_no_mitigation(struct epti_vm *vm)
{
	const struct epti_policy *policy = &vm->state.policy;

	return policy->meltdown_off_reason && policy->meltdown != KVM_EPTI_POLICY_FORCE &&
	       !epti_policy_forces_clearing(policy) && vm->state.guest_clears_buffers;
}

static bool can_rely_on_guest_kpti(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	return vm->detection.switches_cr3 && vm->state.policy.meltdown != KVM_EPTI_POLICY_FORCE &&
	       !vm->state.clearing_failed && epti_claim_kpti_probe(vcpu) &&
	       epti_check_guest_kpti(vcpu) == EPTI_KPTI_ON;
}

/* Soon after a write to an exit's page, a scan may see code that is partly rewritten. */
static bool should_retry_clearing(const struct epti_suspension *suspension)
{
	return suspension->delay && suspension->delay < MAX_FAST_PATH_DELAY &&
	       time_before(jiffies, suspension->end_time + MAX_FAST_PATH_DELAY);
}

static void rely_on_guest_kpti(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	if (vm->state.policy.mds_off_reason || vm->state.guest_clears_buffers) {
		epti_deactivate(vm, KVM_EPTI_REASON_GUEST_KPTI);
	} else if (!epti_start_clearing(vcpu)) {
		if (should_retry_clearing(&vm->suspension))
			suspend_clearing(vm);
		else
			epti_abort_clearing(vm);
	}
}

static void revalidate_active(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_vm *vm = epti->vm;
	enum kvm_epti_reason reason;

	epti_revalidate_tracking(vcpu);

	/* Another vCPU's PML4 may reference this vCPU's PML4 as an L3 table. */
	reason = epti_check_guest_layout(vcpu);
	if (!reason && !epti_try_unhide(vm, epti_get_entry_gfn(kvm_read_cr3(vcpu))))
		reason = KVM_EPTI_REASON_RECURSIVE_TABLES;
	if (reason) {
		epti_reject_guest(vm, reason);
		return;
	}

	if (!vm->detection.user_code_ran)
		epti_revoke_writable_grants(vcpu);
	vm->detection.user_code_ran = true;

	if (needs_fast_path(vm) && (time_after_eq(jiffies, vm->detection.fast_path_time) ||
				    epti_reached_return_threshold(vcpu)))
		enable_fast_path(vcpu);

	if (needs_no_mitigation(vm))
		epti_deactivate(vm, KVM_EPTI_REASON_GUEST_CLEARS);
	else if (can_rely_on_guest_kpti(vcpu))
		rely_on_guest_kpti(vcpu);
	else if (needs_fast_path(vm) &&
		 time_before(vm->detection.fast_path_time, epti->detection.revalidation_time))
		epti->detection.revalidation_time = vm->detection.fast_path_time;
}

/* With offload, only confirmed KPTI counts, and no VERW of an unsupported guest does. */
static enum kvm_epti_reason get_probing_result(struct epti_vm *vm, enum epti_kpti kpti)
{
	u32 offload = vm->state.policy.offload;

	if (kpti == EPTI_KPTI_OFF || (offload && kpti != EPTI_KPTI_ON))
		return vm->state.reject_reason;
	return offload & KVM_EPTI_OFFLOAD_MDS ? KVM_EPTI_REASON_OFFLOAD_UNCLEARED :
						KVM_EPTI_REASON_GUEST_KPTI;
}

static void revalidate_probing(struct kvm_vcpu *vcpu)
{
	enum epti_kpti kpti = epti_check_guest_kpti(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);

	if (kpti != EPTI_KPTI_OFF)
		epti_check_guest_clearing(vcpu, NULL);

	epti_claim_kpti_probe(vcpu);
	epti_deactivate(vm, get_probing_result(vm, kpti));
	vm->detection.kpti_unconfirmed = kpti == EPTI_KPTI_UNCONFIRMED;
}

/* Some kernels can enable and disable KPTI at run time. */
static void revalidate_inactive(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	bool had_kpti = vm->status.reason == KVM_EPTI_REASON_GUEST_KPTI;
	enum epti_kpti kpti;

	if ((!had_kpti && !vm->state.reject_reason) || !epti_runs_os(vcpu) ||
	    !epti_claim_kpti_probe(vcpu))
		return;

	kpti = epti_check_guest_kpti(vcpu);
	if (kpti == EPTI_KPTI_UNCONFIRMED && vm->state.reject_reason)
		return;

	if (had_kpti != (kpti == EPTI_KPTI_ON))
		epti_request_restart(vm);
	else
		vm->detection.kpti_unconfirmed = false;
}

/**
 * epti_revalidate_guest() - Repeat the guest checks before a vCPU runs user code
 * @vcpu: the vCPU
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_revalidate_guest(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_vm *vm = epti->vm;

	lockdep_assert_held(&vm->lock);

	epti->detection.revalidation_time = jiffies + REVALIDATE_INTERVAL;
	epti->detection.validated_cr3 = kvm_read_cr3(vcpu);

	if (vm->state.phase == EPTI_INACTIVE || vm->state.phase == EPTI_CLEARING)
		revalidate_inactive(vcpu);
	else if (vcpu->epti.view && vm->state.phase == EPTI_ACTIVE)
		revalidate_active(vcpu);
	else if (vcpu->epti.view)
		revalidate_probing(vcpu);
}

/*
 * Whether the write of @lstar is by the guest's hypervisor, which any guest process
 * with access to KVM can cause.  The kernel may restore its own value just after
 * VMXOFF.  A crash kernel may write the same value, but has a different GS base.
 */
static bool is_nested_lstar_write(struct kvm_vcpu *vcpu, u64 lstar)
{
	u64 gs = vmx_get_segment_base(vcpu, VCPU_SREG_GS);
	bool vmxon = to_vmx(vcpu)->nested.vmxon;
	struct epti_vcpu *epti = to_epti(vcpu);
	bool is_restore = epti->detection.saved_lstar && lstar == epti->detection.saved_lstar &&
			gs == epti->detection.saved_lstar_gs;

	if (is_restore || !vmxon) {
		epti->detection.saved_lstar = 0;
	} else if (!epti->detection.saved_lstar && !is_guest_mode(vcpu)) {
		epti->detection.saved_lstar = epti_get_lstar(vcpu);
		epti->detection.saved_lstar_gs = gs;
	}
	return is_restore || vmxon;
}

/* A vCPU that has run no kernel since its reset cannot be booting a replacement kernel. */
static bool is_secondary_cpu_start(struct kvm_vcpu *vcpu, struct msr_data *lstar)
{
	return !lstar->host_initiated && !epti_get_lstar(vcpu) && lstar->data &&
	       lstar->data == READ_ONCE(to_epti_vm(vcpu)->detection.lstar);
}

/**
 * epti_record_msr_write() - Detect a change of guest kernel from an MSR write
 * @vcpu: the vCPU
 * @msr: the MSR write, before KVM performs it
 *
 * kexec, kdump and hibernation change kernels without a reset, and the VMM may load
 * another guest.  In each case, LSTAR is written.  A guest hypervisor also writes LSTAR,
 * for its nested guests, but leaves VMX operation before its kernel is replaced.
 *
 * Context: @vcpu must be loaded.
 */
void epti_record_msr_write(struct kvm_vcpu *vcpu, struct msr_data *msr)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	if (msr->index == MSR_LSTAR || msr->index == MSR_SYSCALL_MASK)
		epti_reload_lstar(vcpu);

	if (msr->index != MSR_LSTAR && msr->index != MSR_GS_BASE)
		return;
	if (!msr->host_initiated &&
	    (msr->index == MSR_LSTAR ? is_nested_lstar_write(vcpu, msr->data) :
				       to_vmx(vcpu)->nested.vmxon))
		return;

	epti_set_needs_sync(epti);

	/*
	 * QEMU writes back every register after reading any.  A recheck is sufficient,
	 * except for a blocked VM, whose next kernel could not otherwise be detected.
	 */
	if (msr->host_initiated && msr->index == MSR_LSTAR && msr->data == epti_get_lstar(vcpu) &&
	    READ_ONCE(vcpu->kvm->stat.epti_state) != KVM_EPTI_STATE_BLOCKED) {
		epti_request_recheck(epti->vm);
		epti_request_revalidation(epti);
		epti_discard_ldt_copy(vcpu);
		return;
	}

	epti_set_in_kernel_gs(epti, !msr->host_initiated);
	if (msr->host_initiated) {
		epti_clear_kernel_gs(epti);
		epti_set_loaded_cr3(epti, 0);
	}

	if (msr->index == MSR_LSTAR && !is_secondary_cpu_start(vcpu, msr))
		epti_request_restart(epti->vm);
}
