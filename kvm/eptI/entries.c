// SPDX-License-Identifier: GPL-2.0
/*
 * Redirection of kernel entries to the stubs.  In the user view, the guest's IDTR and
 * TR resolve to a shadow IDT and TSS.  Events in kernel mode use the guest's own
 * tables, with no overhead.
 */
#include <asm/desc.h>

#include "epti.h"
#include "entries.h"
#include "frames.h"
#include "gates.h"
#include "invalidate.h"
#include "shadow.h"
#include "trampolines.h"
#include "vm.h"

#define STUBS_PER_PAGE		(PAGE_SIZE / EPTI_ENTRY_STUB_SIZE)

#define NO_IO_BITMAP		0xffff

/* A nested VM exit raises the limit to 0xffff, which must not count as a change. */
static void get_idt(struct kvm_vcpu *vcpu, struct desc_ptr *idt)
{
	vmx_get_idt(vcpu, idt);
	idt->size = min_t(u16, idt->size, IDT_ENTRIES * sizeof(gate_desc) - 1);
}

/* Returns a copy of @idt's readable gates, which the caller frees.  *@count is their number. */
static gate_desc *read_gates(struct kvm_vcpu *vcpu, const struct desc_ptr *idt, unsigned int *count)
{
	gate_desc *gates = kmalloc(idt->size + 1, GFP_KERNEL_ACCOUNT);
	struct epti_addr_space space = epti_get_addr_space(vcpu);

	*count = 0;
	if (gates)
		*count = epti_read_virtual(&space, idt->address, gates, idt->size + 1) /
			 sizeof(*gates);
	else
		epti_record_oom(to_epti_vm(vcpu));
	return gates;
}

/**
 * epti_get_call_stubs_va() - Get the address of a vCPU's SYSCALL and SYSENTER stubs
 * @vcpu: the vCPU
 *
 * Context: No lock is required.
 * Return: The guest-virtual address of their page.
 */
u64 epti_get_call_stubs_va(struct kvm_vcpu *vcpu)
{
	BUILD_BUG_ON(KVM_MAX_VCPUS * PAGE_SIZE > SZ_16M);

	return EPTI_SYSCALL_STUBS + vcpu->vcpu_idx * PAGE_SIZE;
}

static u64 get_call_stub_va(struct kvm_vcpu *vcpu, int call_index)
{
	return epti_get_call_stubs_va(vcpu) + call_index * EPTI_ENTRY_STUB_SIZE;
}

/**
 * epti_get_guest_sysenter_eip() - Get the guest's own SYSENTER_EIP
 * @vcpu: the vCPU
 * @vmcs_value: the value in the VMCS
 *
 * Context: @vcpu must be loaded.
 * Return: @vmcs_value, or the guest's handler if @vmcs_value is the stub's address.
 */
u64 epti_get_guest_sysenter_eip(struct kvm_vcpu *vcpu, u64 vmcs_value)
{
	u64 guest_eip = to_epti(vcpu)->entries.sysenter_eip;

	return guest_eip && vmcs_value == get_call_stub_va(vcpu, EPTI_SYSENTER) ?
	       guest_eip : vmcs_value;
}

static u64 get_sysenter_eip(struct kvm_vcpu *vcpu)
{
	return epti_get_guest_sysenter_eip(vcpu, vmcs_readl(GUEST_SYSENTER_EIP));
}

/**
 * epti_add_entry_points() - Add the guest's entry points to a scan
 * @vcpu: the vCPU
 * @scan: the scan of the entry code
 * @all_gates: whether to add the handler of every vector
 *
 * By default, handlers that cannot have a stub are omitted.  Those on an IST stack may
 * return to kernel mode through a SWAPGS.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_add_entry_points(struct kvm_vcpu *vcpu, struct epti_scan *scan, bool all_gates)
{
	struct desc_ptr idt;
	unsigned int count;
	gate_desc *gates;

	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	epti_scan_add(scan, epti_get_lstar(vcpu));
	epti_scan_add(scan, get_sysenter_eip(vcpu));

	get_idt(vcpu, &idt);
	gates = read_gates(vcpu, &idt, &count);
	epti_add_gate_handlers(scan, gates, count, all_gates);
	kfree(gates);
}

static bool overlaps_gdt_page(struct kvm_vcpu *vcpu, u64 va, u64 length)
{
	struct desc_ptr gdt;

	vmx_get_gdt(vcpu, &gdt);
	return va >> PAGE_SHIFT <= (gdt.address + gdt.size) >> PAGE_SHIFT &&
	       gdt.address >> PAGE_SHIFT <= (va + length - 1) >> PAGE_SHIFT;
}

/**
 * epti_build_shadow_idt() - Build the shadow IDT and the stub for each vector
 * @vcpu: the vCPU
 *
 * A shadow IDT has no effect on a vCPU without a shadow TSS, so a failure needs no
 * rollback.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_build_shadow_idt(struct kvm_vcpu *vcpu)
{
	gate_desc *gates __free(kfree) = NULL;
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct desc_ptr *idt = &vm->entries.idt;
	unsigned int vector, count;
	struct page *page = NULL;
	struct epti_walk walk;
	u64 length;

	lockdep_assert_held(&vm->lock);

	get_idt(vcpu, idt);
	length = idt->size + 1;
	if (overlaps_gdt_page(vcpu, idt->address, length) ||
	    !epti_track_source(vcpu, idt->address, &walk) ||
	    !epti_track_source(vcpu, idt->address + length - 1, &walk))
		return;

	gates = read_gates(vcpu, idt, &count);
	if (count != length / sizeof(*gates))
		return;

	for (vector = 0; vector < count; vector++) {
		unsigned int offset = vector * EPTI_ENTRY_STUB_SIZE;

		if (vector % STUBS_PER_PAGE == 0) {
			page = epti_alloc_page(vm, &vm->frames.shadow_pages);
			if (!page || !epti_map_code(vcpu, EPTI_VECTOR_STUBS + offset, page))
				return;
		}

		epti_redirect_gate(&vm->entries.vectors[vector], page_address(page) +
				   offset_in_page(offset), EPTI_VECTOR_STUBS + offset, vector,
				   &gates[vector], epti_get_syscall_cs(vcpu));
	}

	vm->entries.idt_shadowed = epti_write_shadow(vcpu, idt->address, gates,
						     count * sizeof(*gates),
						     EPTI_EXPOSED_SHADOW_IDT);
}

static void build_shadow_tss(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_entry_area *area = epti_get_entry_area(epti);
	struct x86_hw_tss tss = {
		.sp0 = EPTI_TRAP_STACK, .sp1 = EPTI_TRAP_STACK, .sp2 = EPTI_TRAP_STACK,
		.ist[EPTI_TRAP_IST - 1] = EPTI_TRAP_STACK,
		.ist[EPTI_AREA_IST - 1] = epti->shadow.area, .io_bitmap_base = NO_IO_BITMAP,
	};
	struct kvm_segment tr;
	struct kvm_vcpu *other_vcpu;
	unsigned long i;

	vmx_get_segment(vcpu, &tr, VCPU_SREG_TR);
	kvm_for_each_vcpu(i, other_vcpu, vcpu->kvm) {
		/* Two vCPUs cannot share an entry stack. */
		if (to_epti(other_vcpu)->shadow.tss_base == tr.base) {
			epti_zap_shadow_state(epti->vm);
			return;
		}
	}

	epti->shadow.tss_base = tr.base;
	area->rsp0 = tr.base + offsetof(struct x86_hw_tss, sp0);
	if (tr.limit < NO_IO_BITMAP && !overlaps_gdt_page(vcpu, tr.base, sizeof(tss)))
		epti_write_shadow(vcpu, tr.base, &tss, sizeof(tss), EPTI_EXPOSED_SHADOW_TSS);
}

static void redirect_call(struct kvm_vcpu *vcpu, int call_index, u64 handler)
{
	struct epti_vcpu_shadow *shadow = &to_epti(vcpu)->shadow;

	if (shadow->syscall_stubs[call_index].guest_rip != handler)
		epti_build_entry(&shadow->syscall_stubs[call_index],
				 page_address(shadow->call_page) +
				 call_index * EPTI_ENTRY_STUB_SIZE,
				 get_call_stub_va(vcpu, call_index), EPTI_STUB_SYSCALL, handler,
				 epti_get_area_alias_va(vcpu));
}

/**
 * epti_redirect_entries() - Build a vCPU's system call stubs and shadow TSS
 * @vcpu: the vCPU
 *
 * @vcpu must be entering or leaving user mode, so that its current descriptor tables
 * are the tables of user mode.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_redirect_entries(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu_shadow *shadow = &to_epti(vcpu)->shadow;
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct desc_ptr idt;

	lockdep_assert_held(&vm->lock);

	if (!vcpu->epti.view || !shadow->area || to_epti(vcpu)->kernel_view != EPTI_VIEW_KERNEL)
		return;

	get_idt(vcpu, &idt);
	if (memcmp(&idt, &vm->entries.idt, sizeof(idt)) ||
	    (shadow->tss_base && shadow->tss_base != vmx_get_segment_base(vcpu, VCPU_SREG_TR))) {
		epti_zap_shadow_state(vm);
		return;
	}

	if (!shadow->call_page) {
		struct page *page = epti_alloc_page(vm, &vm->frames.shadow_pages);

		if (!page || !epti_map_code(vcpu, epti_get_call_stubs_va(vcpu), page))
			return;
		shadow->call_page = page;
	}

	redirect_call(vcpu, EPTI_SYSCALL, epti_get_lstar(vcpu));
	redirect_call(vcpu, EPTI_SYSENTER, get_sysenter_eip(vcpu));
	epti_sync_calls(vcpu);

	if (vm->entries.idt_shadowed && !shadow->tss_base)
		build_shadow_tss(vcpu);
}

static bool is_redirected(struct kvm_vcpu *vcpu, int call_index, u64 handler)
{
	struct epti_stub *stub = &to_epti(vcpu)->shadow.syscall_stubs[call_index];

	return epti_root_is_view(vcpu) && vcpu->epti.view != EPTI_VIEW_EXEMPT && stub->kind &&
	       stub->guest_rip == handler && handler;
}

/* A stub requires that SYSCALL disables interrupts. */
static bool is_syscall_redirected(struct kvm_vcpu *vcpu)
{
	return is_redirected(vcpu, EPTI_SYSCALL, epti_get_lstar(vcpu)) &&
	       (vmx_find_uret_msr(to_vmx(vcpu), MSR_SYSCALL_MASK)->data & X86_EFLAGS_IF);
}

/**
 * epti_sync_calls() - Point SYSCALL and SYSENTER at their stubs, or at the guest's
 *	handlers
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.  If another vCPU discards the stubs concurrently, @vcpu
 *	    synchronizes and calls this again.
 */
void epti_sync_calls(struct kvm_vcpu *vcpu)
{
	u64 guest_eip = get_sysenter_eip(vcpu);
	bool redirect = is_redirected(vcpu, EPTI_SYSENTER, guest_eip);

	to_epti(vcpu)->entries.sysenter_eip = redirect ? guest_eip : 0;
	vmcs_writel(GUEST_SYSENTER_EIP, redirect ? get_call_stub_va(vcpu, EPTI_SYSENTER) :
		    guest_eip);

	if (is_syscall_redirected(vcpu) != to_epti(vcpu)->entries.lstar_redirected)
		epti_reload_lstar(vcpu);
}

/**
 * epti_load_lstar() - Load the SYSCALL stub's address into the CPU's LSTAR
 * @vcpu: the vCPU
 *
 * KVM calls this after it loads the guest's MSRs, including at each nested transition.
 * The guest and the VMM read KVM's unmodified copy.
 *
 * Context: @vcpu must be loaded.
 */
void epti_load_lstar(struct kvm_vcpu *vcpu)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);
	struct vmx_uret_msr *lstar = vmx_find_uret_msr(vmx, MSR_LSTAR);

	vmx->epti->entries.lstar_redirected = is_syscall_redirected(vcpu);
	if (vmx->epti->entries.lstar_redirected && lstar->load_into_hardware)
		kvm_set_user_return_msr(lstar - vmx->guest_uret_msrs,
					get_call_stub_va(vcpu, EPTI_SYSCALL), lstar->mask);
}
