// SPDX-License-Identifier: GPL-2.0
/*
 * User-mode accesses to the upper half that are not kernel entries: the CPU reads a
 * descriptor table, the page is user-accessible, or the access raises a page fault.
 */
#include "epti.h"
#include "access.h"
#include "guest.h"
#include "guest_linux.h"
#include "invalidate.h"
#include "ldt.h"
#include "lock.h"
#include "shadow.h"
#include "state.h"
#include "tracking.h"
#include "user_access.h"
#include "vm.h"
#include "walk_deps.h"
#include "window.h"
#include "writes.h"
#include "trace.h"

static bool is_in_gdt(struct kvm_vcpu *vcpu, u64 va)
{
	return va - vmcs_readl(GUEST_GDTR_BASE) <= vmcs_read32(GUEST_GDTR_LIMIT);
}

/* Map @va in the user view as the guest maps it. */
static bool expose_page(struct kvm_vcpu *vcpu, u64 va, enum epti_exposure exposure)
{
	const u64 inherited_bits = EPTI_PTE_CACHING | EPTI_PTE_PKEY;
	struct epti_vm *vm = to_epti_vm(vcpu);
	u64 *entry = epti_get_free_shadow_pte(vcpu, va);
	struct epti_walk walk;
	gpa_t leaf_gpa;

	if (!entry || !epti_add_shadow_dep(vcpu, va, &walk) ||
	    epti_in_window(vm, gpa_to_gfn(walk.gpa)))
		return false;

	/* The guest may have remapped the page since the caller's walk. */
	if (exposure == EPTI_EXPOSED_USER_PAGE && !walk.user)
		return false;

	leaf_gpa = walk.entry_gpa[walk.depth - 1];
	if (walk.writable)
		epti_set_accessed_dirty(vcpu, &walk, gpa_to_gfn(leaf_gpa), true);

	/* A write to the top L3 table may have discarded the shadow state, including @entry. */
	if (kvm_test_request(KVM_REQ_EPTI_SYNC, vcpu))
		return true;

	epti_set_shadow_pte(vm, entry, gpa_to_gfn(walk.gpa),
			    (walk.entry[walk.depth - 1] & inherited_bits) |
			    EPTI_PTE_EXPOSURE(exposure) | (walk.user ? EPTI_PTE_USER : 0) |
			    (walk.writable ? EPTI_PTE_WRITABLE : 0) |
			    (walk.executable ? 0 : EPTI_PTE_NX));
	return true;
}

/**
 * epti_expose_gdt() - Map a page of the GDT in the user view
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 *
 * The kernel modifies the GDT without a VM exit, so a copy would become stale.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if @va is in the GDT and its page was newly mapped.
 */
bool epti_expose_gdt(struct kvm_vcpu *vcpu, u64 va)
{
	struct epti_vcpu_shadow *shadow = &to_epti(vcpu)->shadow;
	u64 gdt_base = vmcs_readl(GUEST_GDTR_BASE);

	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	if (!is_in_gdt(vcpu, va))
		return false;

	/* The old table's page may be freed. */
	if (shadow->gdt_base && shadow->gdt_base != gdt_base)
		epti_zap_shadow_state(to_epti_vm(vcpu));

	shadow->gdt_base = gdt_base;
	return expose_page(vcpu, va, EPTI_EXPOSED_GDT);
}

/* Fill @instruction with only the bytes that the process may fetch. */
static void read_instruction(struct kvm_vcpu *vcpu, struct epti_instruction *instruction)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	u64 rip = kvm_get_linear_rip(vcpu);
	size_t length = 0, chunk_size;
	struct epti_walk walk;

	*instruction = (struct epti_instruction){
		.is_64bit = is_64_bit_mode(vcpu), .rip = rip, .rsp = kvm_rsp_read(vcpu),
		.rsi = kvm_rsi_read(vcpu), .rdi = kvm_rdi_read(vcpu),
	};

	for (; length < sizeof(instruction->code); length += chunk_size) {
		chunk_size = min(sizeof(instruction->code) - length,
				 PAGE_SIZE - offset_in_page(rip + length));
		if (!epti_walk(&space, rip + length, &walk) || !walk.user || !walk.executable ||
		    kvm_read_guest(vcpu->kvm, walk.gpa, instruction->code + length, chunk_size))
			break;
	}
	instruction->length = length;
}

static bool is_port_io(enum epti_access access)
{
	return access == EPTI_ACCESS_PORT_IO || access == EPTI_ACCESS_STRING_IO;
}

/*
 * KVM's emulator checks the guest's real I/O bitmap.  It receives the bytes that were
 * decoded, so that a process cannot substitute another instruction.  Stock KVM emulates
 * string I/O too, so that needs no EMULTYPE_DEBUG_TRAPS.
 */
static int emulate_port_io(struct kvm_vcpu *vcpu, struct epti_instruction *instruction,
			   enum epti_access access)
{
	return x86_emulate_instruction(vcpu, 0,
				       access == EPTI_ACCESS_PORT_IO ? EMULTYPE_DEBUG_TRAPS : 0,
				       instruction->code, instruction->length);
}

/**
 * epti_emulate_port_io() - Emulate the current user instruction if it is port I/O
 * @vcpu: the vCPU
 * @r: receives the exit handler's return value
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 * Return: %true if it was emulated, which drops its pending exception.
 */
bool epti_emulate_port_io(struct kvm_vcpu *vcpu, int *r)
{
	struct epti_instruction instruction;
	enum epti_access access;

	read_instruction(vcpu, &instruction);
	access = epti_classify_access(&instruction, 0);
	if (is_port_io(access))
		*r = emulate_port_io(vcpu, &instruction, access);
	return is_port_io(access);
}

/* @va is in the upper half, and @walk translates it.  Returns true if a retry can succeed. */
static bool map_user_access(struct kvm_vcpu *vcpu, u64 va, const struct epti_walk *walk)
{
	if (is_in_gdt(vcpu, va))
		epti_expose_gdt(vcpu, va);
	else if (walk->user)
		expose_page(vcpu, va, EPTI_EXPOSED_USER_PAGE);
	else if (epti_is_in_ldt(vcpu, va))
		return epti_copy_ldt(vcpu, true) || kvm_test_request(KVM_REQ_EPTI_SYNC, vcpu);
	else
		return false;
	return true;
}

/*
 * Make the CPU raise the next page fault at @va without a VM exit, unless that would
 * write-track a page table that the process can select.
 */
static void cache_page_fault(struct kvm_vcpu *vcpu, u64 va, const struct epti_walk *walk,
			     bool mapped)
{
	if (mapped && walk->depth < EPTI_LEVELS)
		epti_shadow_supervisor_range(vcpu, va);
	else if (!mapped && (va & PAGE_MASK) == EPTI_LINUX_VSYSCALL_PAGE)
		epti_shadow_absent_page(vcpu, va);
}

/*
 * A hidden frame was reached from the lower half.  Usually the frame was freed, together
 * with a PML4 that is still tracked.  Returns true if a retry can succeed.
 */
static bool unhide_walk(struct kvm_vcpu *vcpu, const struct epti_walk *walk, bool mapped)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	int depth;

	/* A recursive entry leads to live tables, and a search for freed ones stops every vCPU. */
	if (!walk->user && walk->depth &&
	    epti_get_entry_gfn(walk->entry[0]) == gpa_to_gfn(walk->entry_gpa[0]))
		return false;

	/* The violation may be for a later frame of the walk, below a shadow table. */
	for (depth = 0; depth < walk->depth; depth++) {
		if (!epti_try_unhide(vm, gpa_to_gfn(walk->entry_gpa[depth])))
			return false;
	}
	return !mapped || epti_try_unhide(vm, gpa_to_gfn(walk->gpa));
}

static void inject_page_fault(struct kvm_vcpu *vcpu, u64 va, bool mapped, enum epti_access access)
{
	struct x86_exception fault = {
		.vector = PF_VECTOR, .error_code_valid = true, .address = va,
		.error_code = PFERR_USER_MASK,
	};

	if (mapped)
		fault.error_code |= PFERR_PRESENT_MASK;
	if (access == EPTI_ACCESS_WRITE)
		fault.error_code |= PFERR_WRITE_MASK;
	if (access == EPTI_ACCESS_FETCH &&
	    ((vcpu->arch.efer & EFER_NX) || kvm_is_cr4_bit_set(vcpu, X86_CR4_SMEP)))
		fault.error_code |= PFERR_FETCH_MASK;

	kvm_inject_emulated_page_fault(vcpu, &fault);
}

/* The kernel has mapped one of its live L3 tables for the process. */
static int emulate_permitted_access(struct kvm_vcpu *vcpu)
{
	int r = kvm_emulate_instruction(vcpu, EMULTYPE_OPTIONAL | EMULTYPE_DEBUG_TRAPS);

	if (r != -EOPNOTSUPP)
		return r;

	kvm_queue_exception(vcpu, UD_VECTOR);
	return 1;
}

/**
 * epti_handle_user_access() - Handle an EPT violation by user code in the user view
 * @vcpu: the vCPU
 * @violation: the EPT violation
 *
 * Context: May take vm->lock.  @vcpu must be loaded.
 * Return: 1 to resume the guest, 0 to exit to the VMM, or a negative error code.
 */
int epti_handle_user_access(struct kvm_vcpu *vcpu, const struct epti_violation *violation)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_instruction instruction;
	enum epti_access access;
	u64 va = violation->va;
	struct epti_walk walk;
	bool mapped;

	++vcpu->stat.epti_user_accesses;
	trace_kvm_epti_user_access(vcpu, va);

	scoped_guard(epti_vm, vm) {
		/* The views have changed since the exit. */
		if (kvm_test_request(KVM_REQ_EPTI_SYNC, vcpu))
			return 1;

		mapped = epti_walk(&space, va, &walk);
		if (mapped && walk.user && epti_walk_enters_window(vm, &walk)) {
			epti_relocate_window(vm);
			return 1;
		}
		if (epti_in_upper_half(va) ? mapped && map_user_access(vcpu, va, &walk) :
		    unhide_walk(vcpu, &walk, mapped))
			return 1;
		if (epti_in_upper_half(va))
			cache_page_fault(vcpu, va, &walk, mapped);
	}

	if (mapped && walk.user)
		return emulate_permitted_access(vcpu);

	read_instruction(vcpu, &instruction);
	access = epti_classify_access(&instruction, va);
	if (is_port_io(access))
		return emulate_port_io(vcpu, &instruction, access);

	/* A call gate faults on the TSS or the inner stack, and cannot be emulated. */
	if (access == EPTI_ACCESS_FAR_CALL && epti_has_call_gates(vcpu)) {
		scoped_guard(epti_vm, vm)
			epti_reject_guest(vm, KVM_EPTI_REASON_CALL_GATES);
		return 1;
	}

	inject_page_fault(vcpu, va, mapped, access);
	return 1;
}
