// SPDX-License-Identifier: GPL-2.0
/* The counterpart of eptI/guest.c: a snapshot from the registers that QEMU's monitor shows. */
#include <string.h>
#include <linux/kernel.h>
#include <asm/processor-flags.h>

#include "sample.h"

#define EFER_LMA		BIT_ULL(10)
#define EFER_NX			BIT_ULL(11)
#define SEGMENT_PRESENT		BIT_ULL(15)
#define SELECTOR_OFFSET		GENMASK_ULL(15, 3)
#define USER_CPL		3

static bool read_guest(void *guest, u64 gpa, void *buffer, size_t length)
{
	u64 gfn = gpa / EPTI_PAGE_SIZE, offset = gpa % EPTI_PAGE_SIZE;
	struct sample *sample = guest;
	struct cached_page *tag = &sample->tags[gfn % CACHE_PAGES];
	u8 *page = sample->pages[gfn % CACHE_PAGES];

	if (!tag->is_valid || tag->gfn != gfn)
		*tag = (struct cached_page){ true, sample->read_page(gfn, page), gfn };
	if (!tag->is_ram || length > EPTI_PAGE_SIZE - offset)
		return false;

	memcpy(buffer, page + offset, length);
	return true;
}

static enum epti_paging get_paging_mode(const struct epti_survey_registers *registers)
{
	if (registers->efer & EFER_LMA)
		return registers->cr4 & X86_CR4_LA57 ? EPTI_PAGING_5LEVEL : EPTI_PAGING_4LEVEL;
	return registers->cr4 & X86_CR4_PAE ? EPTI_PAGING_PAE : EPTI_PAGING_32BIT;
}

/* Returns bits 63:32 of the base of the system descriptor at @selector, in their position. */
static u64 read_upper_base(const struct epti_snapshot *snapshot, u64 selector)
{
	struct ldttss_desc descriptor = {};

	epti_read_virtual(&snapshot->space, snapshot->gdt_base + (selector & SELECTOR_OFFSET),
			  &descriptor, sizeof(descriptor));
	return (u64)descriptor.base3 << 32;
}

/*
 * Fill the zeroed @sample, except for its snapshot's syscall_entry.  Returns
 * EPTI_SURVEY_PREDICTED if the sample is usable.
 */
enum epti_survey_result load_sample(struct sample *sample,
				    const struct epti_survey_registers *registers,
				    epti_survey_read_page_t *read_page)
{
	struct epti_snapshot *snapshot = &sample->snapshot;
	size_t idt_size;
	u8 gdt_byte;

	if (!(registers->cr0 & X86_CR0_PG) || registers->smm)
		return EPTI_SURVEY_NO_OS;

	sample->read_page = read_page;
	sample->has_nx = registers->efer & EFER_NX;
	*snapshot = (struct epti_snapshot){
		.space = { read_guest, sample, registers->cr3, get_paging_mode(registers) },
		.user_mode = registers->cpl == USER_CPL,
		.in_hypervisor = (registers->cr4 & X86_CR4_VMXE) && registers->cpl != USER_CPL,
		.idt_base = registers->idt_base, .tss_base = registers->tss_base,
		.gdt_base = registers->gdt_base, .gdt_limit = registers->gdt_limit,
		.ldt_base = registers->ldt_base, .ldt_limit = registers->ldt_limit,
		.has_ldt = registers->ldt_flags & SEGMENT_PRESENT,
	};
	if (!epti_read_virtual(&snapshot->space, snapshot->gdt_base, &gdt_byte, 1))
		return EPTI_SURVEY_UNMAPPED;
	if (!epti_in_long_mode(&snapshot->space))
		return EPTI_SURVEY_PREDICTED;

	if (!registers->is_64bit_code) {
		snapshot->tss_base |= read_upper_base(snapshot, registers->tss_selector);
		snapshot->ldt_base |= read_upper_base(snapshot, registers->ldt_selector);
	}
	idt_size = min_t(u64, registers->idt_limit, sizeof(sample->gates) - 1) + 1;
	sample->gate_count = epti_read_virtual(&snapshot->space, snapshot->idt_base, sample->gates,
					       idt_size) / sizeof(gate_desc);
	return EPTI_SURVEY_PREDICTED;
}
