// SPDX-License-Identifier: GPL-2.0
/*
 * Stubs are atomic: every VM exit moves the vCPU to a guest instruction before KVM can
 * inject an event or the VMM can read its registers.  An entry stub is completed, and
 * an exit stub is rolled back.
 */
#include "epti.h"
#include "entries.h"
#include "trampolines.h"
#include "unwind.h"
#include "trace.h"

#define AREA_FIELD_OFFSET(field) \
	(offsetof(struct epti_entry_area, field) - offsetof(struct epti_entry_area, rax))

static_assert(AREA_FIELD_OFFSET(rax) == EPTI_AREA_RAX);
static_assert(AREA_FIELD_OFFSET(rcx) == EPTI_AREA_RCX);
static_assert(AREA_FIELD_OFFSET(rsp) == EPTI_AREA_RSP);
static_assert(AREA_FIELD_OFFSET(self) == EPTI_AREA_SELF);
static_assert(AREA_FIELD_OFFSET(rsp0) == EPTI_AREA_RSP0);

static const struct epti_stub *find_stub(struct kvm_vcpu *vcpu, u64 rip, unsigned int *offset)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_patches *patches = &epti->vm->patches;
	u64 vector = (rip - EPTI_VECTOR_STUBS) / EPTI_ENTRY_STUB_SIZE;
	u64 call_index = (rip - epti_get_call_stubs_va(vcpu)) / EPTI_ENTRY_STUB_SIZE;
	unsigned int site_index = offset_in_page(rip) / EPTI_EXIT_STUB_SIZE;

	*offset = rip % EPTI_ENTRY_STUB_SIZE;
	if (vector < IDT_ENTRIES)
		return &epti->vm->entries.vectors[array_index_nospec(vector, IDT_ENTRIES)];
	if (call_index < EPTI_NR_SYSCALL_STUBS)
		return &epti->shadow.syscall_stubs[array_index_nospec(call_index,
								      EPTI_NR_SYSCALL_STUBS)];

	*offset = rip % EPTI_EXIT_STUB_SIZE;
	if (site_index >= patches->nr_exits)
		return NULL;
	if (rip - EPTI_GROUP_STUBS < SZ_16M)
		return &patches->exits[site_index];

	/* A dispatcher has the register state of the stub's first instruction. */
	if (epti->vm->trampolines.layout.groups.count > 1)
		*offset = 0;
	return rip - EPTI_EXIT_STUBS < SZ_16M ? &patches->exits[site_index] : NULL;
}

static enum epti_patch_trap find_patch_trap(struct epti_patches *patches, u64 rip)
{
	unsigned int i;

	for (i = 0; i < patches->nr_exits; i++) {
		if (rip == patches->exits[i].guest_rip + EPTI_SWAPGS_LENGTH)
			return EPTI_TRAP_IN_JUMP;
	}
	for (i = 0; i < patches->nr_cr3_traps; i++) {
		if (rip == patches->cr3_traps[i])
			return EPTI_TRAP_CR3_LOAD;
	}
	return EPTI_TRAP_NONE;
}

/**
 * epti_record_stub() - Record the stub that a VM exit interrupted
 * @vcpu: the vCPU
 *
 * The record is a copy: once interrupts are enabled, another vCPU may discard the
 * stubs.
 *
 * Context: @vcpu must be loaded, and interrupts disabled.
 */
void epti_record_stub(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	const struct epti_stub *stub = NULL;
	u64 rip = kvm_rip_read(vcpu);

	if (!epti->vm->trampolines.installed || !epti_in_upper_half(rip) || vmx_get_cpl(vcpu))
		return;

	if (epti->shadow.area || epti_clears_only(epti))
		stub = find_stub(vcpu, rip, &epti->unwind.offset);
	if (stub)
		epti->unwind.stub = *stub;
	else if (to_vmx(vcpu)->exit_reason.basic == EXIT_REASON_EXCEPTION_NMI &&
		 is_invalid_opcode(vmx_get_intr_info(vcpu)) && vcpu->epti.view == EPTI_VIEW_KERNEL)
		epti->unwind.trap = find_patch_trap(&epti->vm->patches, rip);
}

static void swap_gs(struct kvm_vcpu *vcpu)
{
	u64 gs_base = vmx_get_segment_base(vcpu, VCPU_SREG_GS);
	struct msr_data kernel_gs_msr = { .index = MSR_KERNEL_GS_BASE };

	vmx_get_msr(vcpu, &kernel_gs_msr);
	swap(gs_base, kernel_gs_msr.data);
	vmx_set_msr(vcpu, &kernel_gs_msr);

	vmcs_writel(GUEST_GS_BASE, gs_base);
	vmx_segment_cache_clear(to_vmx(vcpu));
}

/* Write the interrupt frame to the RSP0 stack, as the CPU does on stock KVM. */
static void copy_interrupt_frame(struct kvm_vcpu *vcpu, struct epti_entry_area *area,
				 unsigned int size)
{
	u64 rsp0 = vmx_get_segment_base(vcpu, VCPU_SREG_TR) + offsetof(struct x86_hw_tss, sp0);
	struct x86_exception fault;
	u64 rsp;

	if (kvm_read_guest_virt(vcpu, rsp0, &rsp, sizeof(rsp), &fault) == X86EMUL_CONTINUE) {
		rsp = ALIGN_DOWN(rsp, 16) - size;
		kvm_rsp_write(vcpu, rsp);
		if (kvm_write_guest_virt_system(vcpu, rsp, (void *)&area->rax - size, size,
						&fault) == X86EMUL_CONTINUE)
			return;
	}
	kvm_queue_exception_e(vcpu, DF_VECTOR, 0);
}

/* The RF that the VM exit saved applies to the stub's instruction, not to the guest's. */
static void set_resume_flag(struct kvm_vcpu *vcpu, bool enable)
{
	vmx_set_rflags(vcpu,
		       (vmx_get_rflags(vcpu) & ~X86_EFLAGS_RF) | (enable ? X86_EFLAGS_RF : 0));
}

/* Recover the registers and the interrupt frame, as far as the stub has not. */
static void recover_from_entry_area(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_entry_area *area = epti_get_entry_area(epti);
	struct epti_stub *stub = &epti->unwind.stub;
	unsigned int offset = epti->unwind.offset;
	struct epti_stub_regs regs = {
		.rax = kvm_rax_read(vcpu), .rcx = kvm_rcx_read(vcpu),
		.rsp = kvm_rsp_read(vcpu), .r11 = kvm_r11_read(vcpu),
	};

	epti_recover_regs(stub, offset, area, &regs);
	kvm_rax_write(vcpu, regs.rax);
	kvm_rcx_write(vcpu, regs.rcx);
	kvm_rsp_write(vcpu, regs.rsp);
	kvm_r11_write(vcpu, regs.r11);

	if (stub->kind == EPTI_STUB_INTERRUPT && offset < stub->moved_offset)
		copy_interrupt_frame(vcpu, area, EPTI_IRET_FRAME_SIZE);
	else if (stub->kind == EPTI_STUB_FAULT && offset < stub->moved_offset)
		copy_interrupt_frame(vcpu, area, EPTI_IRET_FRAME_SIZE + sizeof(u64));

	/* Clear the saved registers, as the remainder of the stub does. */
	memset(area, 0, offsetof(struct epti_entry_area, rsp));
}

/* Undo an exit stub's SWAPGS, and the STI that precedes SYSEXIT. */
static void undo_exit(struct kvm_vcpu *vcpu)
{
	swap_gs(vcpu);
	vmx_set_rflags(vcpu, vmx_get_rflags(vcpu) & ~X86_EFLAGS_IF);
	vmx_set_interrupt_shadow(vcpu, 0);
}

/**
 * epti_leave_stub() - Move a vCPU from the recorded stub to a guest instruction
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 */
void epti_leave_stub(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_stub *stub = &epti->unwind.stub;
	unsigned int offset = epti->unwind.offset;

	trace_kvm_epti_leave_stub(vcpu, stub->guest_rip);

	if (stub->kind != EPTI_STUB_CLEARING) {
		recover_from_entry_area(vcpu);
	} else if (stub->resume_offset && offset == stub->resume_offset) {
		/* The guest's instruction after the SWAPGS cannot be undone. */
		set_resume_flag(vcpu, false);
		kvm_rip_write(vcpu, stub->guest_rip + EPTI_SWAPGS_LENGTH + offset -
				    stub->swapped_offset);
		return;
	}

	if (epti_was_in_exit_stub(epti) && offset >= stub->swapped_offset)
		undo_exit(vcpu);

	/* Instruction breakpoints have been checked at the SWAPGS, but not at a handler. */
	set_resume_flag(vcpu, epti_was_in_exit_stub(epti));
	kvm_rip_write(vcpu, stub->guest_rip);
}
