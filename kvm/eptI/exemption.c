// SPDX-License-Identifier: GPL-2.0
/*
 * Process exemption.  The exempt view hides nothing, so a vCPU may be in it only while its
 * CR3 is known to be an exempt process's:
 *
 * - verified: KVM has seen the credential in user mode, and no CR3 load has exited since; or
 * - a target: the same, and the PML4 has not been written since.  Any reuse of a PML4 for
 *   another process writes it.
 *
 * In that view, every CR3 load but a target's causes a VM exit.  VMFUNC cannot reach it.
 */
#include "epti.h"
#include "detect.h"
#include "entries.h"
#include "exemption.h"
#include "frame_ring.h"
#include "ldt.h"
#include "lock.h"
#include "status.h"
#include "switch.h"
#include "tracking.h"
#include "vm.h"
#include "trace.h"

/*
 * KVM cannot count the system calls that the exempt view has made faster.  So it bounds
 * the loss instead: at about 2 us for an exit and its TLB misses, this is 0.5% of the time.
 */
static const struct epti_rate exit_rate = { .interval_ns = 400 * NSEC_PER_USEC, .burst = 128 };

/* Write-tracking costs far more than an exit, so a PML4 must first be verified this often. */
#define TARGET_THRESHOLD	8

/* After the exempt view, this many CR3 loads still exit, to detect a switch back. */
#define ISOLATED_LOADS		4

static struct epti_exemption *to_exemption(struct kvm_vcpu *vcpu)
{
	return &to_epti(vcpu)->exemption;
}

static bool in_exempt_view(struct kvm_vcpu *vcpu)
{
	return vcpu->epti.view == EPTI_VIEW_EXEMPT;
}

/* Only in user mode is the bitmap certain to be the current task's.  A set bit denies its port. */
static bool has_credential(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	u16 bitmap_base, denied_ports;
	struct kvm_segment tr;
	u32 offset;

	vmx_get_segment(vcpu, &tr, VCPU_SREG_TR);
	if (epti_read_virtual(&space, tr.base + offsetof(struct x86_hw_tss, io_bitmap_base),
			      &bitmap_base, sizeof(bitmap_base)) != sizeof(bitmap_base))
		return false;

	offset = bitmap_base + KVM_EPTI_EXEMPT_PORT_BASE / BITS_PER_BYTE;
	return bitmap_base >= sizeof(struct x86_hw_tss) && offset < tr.limit &&
	       epti_read_virtual(&space, tr.base + offset, &denied_ports, sizeof(denied_ports)) ==
	       sizeof(denied_ports) && (denied_ports ^ KVM_EPTI_EXEMPT_PORT_MASK) == U16_MAX;
}

static bool has_same_pml4(u64 cr3, u64 other_cr3)
{
	return !((cr3 ^ other_cr3) & EPTI_PTE_ADDRESS);
}

static bool has_target_pml4(const struct epti_exemption *exemption, u64 cr3)
{
	unsigned int i;

	for (i = 0; i < EPTI_CR3_TARGETS; i++) {
		if (exemption->targets[i] && has_same_pml4(exemption->targets[i], cr3))
			return true;
	}
	return false;
}

static void update_cr3_exiting(struct kvm_vcpu *vcpu)
{
	struct epti_exemption *exemption = to_exemption(vcpu);

	if (in_exempt_view(vcpu))
		epti_set_cr3_exiting(vcpu, true, exemption->targets);
	else
		epti_set_cr3_exiting(vcpu, exemption->isolated_loads_left, NULL);
}

static void add_target(struct kvm_vcpu *vcpu, u64 operand)
{
	struct epti_exemption *exemption = to_exemption(vcpu);
	unsigned int i;

	for (i = 0; i < EPTI_CR3_TARGETS; i++) {
		if (exemption->targets[i] == operand)
			return;
	}

	for (i = 0; i < EPTI_CR3_TARGETS && exemption->targets[i]; i++)
		;
	if (i == EPTI_CR3_TARGETS)
		i = exemption->next_target++ % EPTI_CR3_TARGETS;

	exemption->targets[i] = operand;
	update_cr3_exiting(vcpu);
}

/* The exempt view has no stubs, and the guest's own tables handle every kernel entry. */
static void update_view_controls(struct kvm_vcpu *vcpu)
{
	vmcs_write64(VM_FUNCTION_CONTROL, in_exempt_view(vcpu) ? 0 : VMX_VMFUNC_EPTP_SWITCHING);
	update_cr3_exiting(vcpu);
	epti_sync_calls(vcpu);
}

static void enter_exempt_view(struct kvm_vcpu *vcpu)
{
	epti_switch_view(vcpu, EPTI_VIEW_EXEMPT);
	if (!in_exempt_view(vcpu))
		return;

	++vcpu->stat.epti_exempt_entries;
	trace_kvm_epti_exempt(vcpu, kvm_read_cr3(vcpu));

	to_exemption(vcpu)->isolated_loads_left = ISOLATED_LOADS;
	epti_discard_ldt_copy(vcpu);
	update_view_controls(vcpu);
}

/* Make the next return to user mode take the trap path, on which the credential is checked. */
static void trap_next_return(struct kvm_vcpu *vcpu)
{
	struct epti_exemption *exemption = to_exemption(vcpu);

	if (vcpu->epti.view == EPTI_VIEW_UNPATCHED)
		return;

	epti_charge_rate(&exemption->exits, exit_rate);
	epti_skip_revalidation(vcpu);
	epti_switch_view(vcpu, EPTI_VIEW_UNPATCHED);
}

/* The vCPU may be at an instruction that a patch overwrites, so it needs the unpatched view. */
static void leave_exempt_view(struct kvm_vcpu *vcpu)
{
	to_exemption(vcpu)->verified_cr3 = 0;
	trap_next_return(vcpu);

	/* The switch may have been refused, but the view is safe only with its controls. */
	if (in_exempt_view(vcpu))
		kvm_epti_reset_view(vcpu, EPTI_VIEW_UNPATCHED);
	update_view_controls(vcpu);
}

static unsigned int *get_verification_count(struct epti_exemption *exemption, gfn_t gfn)
{
	unsigned int i;

	for (i = 0; i < EPTI_EXEMPT_CANDIDATES; i++) {
		if (exemption->candidates[i].gfn == gfn)
			return &exemption->candidates[i].count;
	}

	i = exemption->next_candidate++ % EPTI_EXEMPT_CANDIDATES;
	exemption->candidates[i].gfn = gfn;
	exemption->candidates[i].count = 0;
	return &exemption->candidates[i].count;
}

/* The process has the PML4 loaded, so it cannot be freed before it is write-tracked. */
static bool cache_pml4(struct kvm_vcpu *vcpu, gfn_t gfn)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	guard(epti_vm)(vm);

	/* The policy or the phase may have changed. */
	if (kvm_test_request(KVM_REQ_EPTI_SYNC, vcpu))
		return false;

	return epti_ring_has_frame(vm, EPTI_RING_EXEMPT, gfn) ||
	       (epti_ring_accepts_frames(vm, EPTI_RING_EXEMPT) &&
		epti_add_ring_frame(vm, EPTI_RING_EXEMPT, gfn));
}

/* Count a verification of the current PML4, and make it a target if it is frequent. */
static void count_verification(struct kvm_vcpu *vcpu, u64 cr3)
{
	struct epti_exemption *exemption = to_exemption(vcpu);
	unsigned int *count = get_verification_count(exemption, epti_get_entry_gfn(cr3));

	if (++*count < TARGET_THRESHOLD)
		return;

	/* Only the operand has the no-flush bit, which a target must match. */
	if (cache_pml4(vcpu, epti_get_entry_gfn(cr3)))
		add_target(vcpu, has_same_pml4(exemption->last_miss, cr3) ? exemption->last_miss :
									    cr3);
	else
		*count = 0;
}

/* The status must show the exemption before the process runs. */
static void report_exemption(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	guard(epti_vm)(vm);

	/* The policy may have changed.  The request aborts this entry. */
	if (kvm_test_request(KVM_REQ_EPTI_SYNC, vcpu))
		return;

	epti_set_exemptions_used(vm, true);
	epti_report_status(vm);
}

/* A process may drop its credential while its PML4 is a target on any vCPU. */
static void revoke_pml4(struct epti_vm *vm, gfn_t gfn)
{
	/* Nearly every PML4 is writable, and then needs no lock. */
	if (kvm_epti_get_access(vm->kvm, EPTI_VIEW_KERNEL, gfn) & EPTI_W)
		return;

	guard(epti_vm)(vm);
	epti_remove_ring_frame(vm, gfn, BIT(EPTI_RING_EXEMPT));
}

static void check_process(struct kvm_vcpu *vcpu, u64 cr3)
{
	struct epti_exemption *exemption = to_exemption(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);

	exemption->check_time = jiffies;
	exemption->checked_cr3 = cr3;
	exemption->lacks_credential = !has_credential(vcpu);
	exemption->verified_cr3 = exemption->lacks_credential ? 0 : cr3;

	/* If that revokes one of this vCPU's targets, the request aborts this entry. */
	if (exemption->lacks_credential) {
		revoke_pml4(vm, epti_get_entry_gfn(cr3));
		return;
	}

	if (!READ_ONCE(vm->status.exemptions_used))
		report_exemption(vcpu);
	if (!in_exempt_view(vcpu) && !has_target_pml4(exemption, cr3))
		count_verification(vcpu, cr3);
}

/* Each address space is checked at most once in a jiffy, until a CR3 load exits. */
static bool needs_check(struct kvm_vcpu *vcpu, u64 cr3)
{
	struct epti_exemption *exemption = to_exemption(vcpu);

	return time_after(jiffies, exemption->check_time) ||
	       (!in_exempt_view(vcpu) && exemption->checked_cr3 != cr3);
}

/* A process that mostly runs in the kernel is rarely in user mode at a VM exit. */
static bool should_sample_process(struct kvm_vcpu *vcpu, u64 cr3)
{
	struct epti_exemption *exemption = to_exemption(vcpu);

	return READ_ONCE(to_epti_vm(vcpu)->status.exemptions_used) &&
	       time_after(jiffies, exemption->check_time) &&
	       !(exemption->lacks_credential && exemption->checked_cr3 == cr3);
}

/**
 * epti_update_exemption() - Enter or leave the exempt view, before a VM entry
 * @vcpu: the vCPU, in EPTI_MODE_EXEMPT
 * @in_user_mode: whether its CPL is 3
 *
 * Context: May take vm->lock.  @vcpu must be loaded.
 */
void epti_update_exemption(struct kvm_vcpu *vcpu, bool in_user_mode)
{
	struct epti_exemption *exemption = to_exemption(vcpu);
	u64 cr3 = kvm_read_cr3(vcpu);

	if (!in_exempt_view(vcpu)) {
		exemption->verified_cr3 = 0;
		if (!epti_rate_allows(&exemption->exits, exit_rate))
			return;
	}

	if (in_user_mode && needs_check(vcpu, cr3))
		check_process(vcpu, cr3);

	if ((cr3 && cr3 == exemption->verified_cr3) || has_target_pml4(exemption, cr3)) {
		if (!in_exempt_view(vcpu))
			enter_exempt_view(vcpu);
	} else if (in_exempt_view(vcpu)) {
		leave_exempt_view(vcpu);
	} else if (!in_user_mode && should_sample_process(vcpu, cr3)) {
		exemption->checked_cr3 = 0;
		trap_next_return(vcpu);
	}
}

/**
 * epti_handle_exempt_cr3_load() - Account for a CR3 load that exemption has intercepted
 * @vcpu: the vCPU, in EPTI_MODE_EXEMPT, on which the load has been emulated
 * @operand: the value that was loaded
 *
 * Context: @vcpu must be loaded.
 */
void epti_handle_exempt_cr3_load(struct kvm_vcpu *vcpu, u64 operand)
{
	struct epti_exemption *exemption = to_exemption(vcpu);
	bool is_within_rate;

	epti_charge_rate(&exemption->exits, exit_rate);
	is_within_rate = epti_rate_allows(&exemption->exits, exit_rate);

	exemption->verified_cr3 = 0;
	exemption->checked_cr3 = 0;
	exemption->last_miss = operand;

	if (is_within_rate && has_target_pml4(exemption, operand)) {
		add_target(vcpu, operand);
		return;
	}

	if (!is_within_rate)
		exemption->isolated_loads_left = 0;
	else if (!in_exempt_view(vcpu) && exemption->isolated_loads_left)
		exemption->isolated_loads_left--;

	if (in_exempt_view(vcpu)) {
		leave_exempt_view(vcpu);
		return;
	}

	update_cr3_exiting(vcpu);
	if (is_within_rate)
		trap_next_return(vcpu);
}

/**
 * epti_stop_exemption() - Return a vCPU to the two views, before it synchronizes
 * @vcpu: the vCPU, in EPTI_MODE_EXEMPT
 *
 * epti_sync_tracking() then sets its CR3 controls.
 *
 * Context: @vcpu must be loaded.
 */
void epti_stop_exemption(struct kvm_vcpu *vcpu)
{
	to_exemption(vcpu)->isolated_loads_left = 0;
	if (in_exempt_view(vcpu))
		leave_exempt_view(vcpu);
}

/**
 * epti_sync_exemption() - Drop a vCPU's revoked targets, after it has synchronized
 * @vcpu: the vCPU
 *
 * The CR3 modes of tracking need the CR3 controls for themselves.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if @vcpu may run exempt processes.
 */
bool epti_sync_exemption(struct kvm_vcpu *vcpu)
{
	struct epti_exemption *exemption = to_exemption(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	unsigned int i;

	lockdep_assert_held(&vm->lock);

	if (!vm->state.policy.exemptions || vm->tracking.mode != KVM_EPTI_TRACKING_ROOT ||
	    !vm->trampolines.installed || !vcpu->epti.view ||
	    to_epti(vcpu)->kernel_view != EPTI_VIEW_KERNEL)
		return false;

	for (i = 0; i < EPTI_CR3_TARGETS; i++) {
		if (!epti_ring_has_frame(vm, EPTI_RING_EXEMPT,
					 epti_get_entry_gfn(exemption->targets[i])))
			exemption->targets[i] = 0;
	}

	exemption->checked_cr3 = 0;
	memset(exemption->candidates, 0, sizeof(exemption->candidates));
	return true;
}
