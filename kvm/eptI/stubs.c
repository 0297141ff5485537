// SPDX-License-Identifier: GPL-2.0
/* Assembly of stubs from their templates, and recovery of registers from an interrupted stub. */
#include <linux/kernel.h>
#include <linux/string.h>
#include <linux/unaligned.h>

#include "stubs.h"
#include "templates.h"

#define INT3		0xcc

struct builder {
	u8 *code;
	u64 address;
	size_t size, length;
	bool failed;

	/* The values for the next template's patch points. */
	u64 area, target;
	s32 offset;
	u32 immediate;
};

/* Fill in the patch point that ends @end bytes into the stub. */
static void apply_patch_point(struct builder *builder, size_t end, unsigned int kind)
{
	u8 *field64 = builder->code + end - sizeof(u64),
	   *field32 = builder->code + end - sizeof(u32);
	u64 distance = -(builder->address + end);

	switch (kind) {
	case EPTI_PATCH_AREA:
		put_unaligned_le64(get_unaligned_le64(field64) + builder->area, field64);
		break;
	case EPTI_PATCH_OFFSET:
		put_unaligned_le32(get_unaligned_le32(field32) + builder->offset, field32);
		break;
	case EPTI_PATCH_IMMEDIATE:
		put_unaligned_le32(builder->immediate, field32);
		break;
	case EPTI_PATCH_TARGET:
	case EPTI_PATCH_AREA_ALIAS:
		distance += kind == EPTI_PATCH_TARGET ? builder->target :
			    builder->area + (s32)get_unaligned_le32(field32);
		builder->failed |= distance != (u64)(s32)distance;
		put_unaligned_le32(distance, field32);
		break;
	}
}

static bool append_code(struct builder *builder, const u8 *code, size_t length)
{
	if (length > builder->size - builder->length) {
		builder->failed = true;
		return false;
	}

	memcpy(builder->code + builder->length, code, length);
	builder->length += length;
	return true;
}

static void append_template(struct builder *builder, const u8 *start, const u8 *end)
{
	size_t start_offset = start - epti_templates, end_offset = end - epti_templates;
	const struct patch_point *point;

	if (!append_code(builder, start, end - start))
		return;

	for (point = epti_patch_points; point < epti_patch_points_end; point++) {
		if (point->end > start_offset && point->end <= end_offset)
			apply_patch_point(builder, builder->length - (end_offset - point->end),
					  point->kind);
	}
}

#define APPEND(builder, name)	append_template(builder, epti_##name, epti_##name##_end)

static void append_body(struct builder *builder, struct epti_stub *stub, const u8 *start,
			const u8 *saved, const u8 *moved, const u8 *restored, const u8 *end)
{
	stub->first_store_offset = builder->length;
	stub->saved_offset = builder->length + (saved - start);
	stub->moved_offset = builder->length + (moved - start);
	stub->restored_offset = builder->length + (restored - start);
	append_template(builder, start, end);
	stub->swapped_offset = builder->length;
}

#define APPEND_BODY(builder, stub, name) \
	append_body(builder, stub, epti_##name, epti_##name##_saved, epti_##name##_moved, \
		    epti_##name##_restored, epti_##name##_end)

/**
 * epti_build_entry() - Build an entry stub
 * @stub: receives the stub's description
 * @code: receives the machine code
 * @address: the guest-virtual address at which @code will run
 * @kind: the kind of stub
 * @handler: the guest's handler
 * @area: the address of the entry area's alias, for EPTI_STUB_SYSCALL
 *
 * Context: No lock is required.
 * Return: %false if a displacement is out of range.
 */
bool epti_build_entry(struct epti_stub *stub, u8 *code, u64 address, enum epti_stub_kind kind,
		      u64 handler, u64 area)
{
	struct builder builder = {
		.code = code, .address = address, .size = EPTI_ENTRY_STUB_SIZE,
		.area = area, .target = handler,
	};

	memset(code, INT3, builder.size);

	if (kind == EPTI_STUB_SYSCALL)
		APPEND_BODY(&builder, stub, syscall);
	else if (kind == EPTI_STUB_FAULT)
		APPEND_BODY(&builder, stub, fault);
	else
		APPEND_BODY(&builder, stub, interrupt);

	stub->guest_rip = handler;
	stub->kind = builder.failed ? EPTI_STUB_NONE : kind;
	return !builder.failed;
}

/* The loads change no input of the tail, so the guest can repeat them after a rollback. */
static void append_loads(struct builder *builder, const struct epti_site *site)
{
	size_t length = (epti_loads_end - epti_loads) / EPTI_NR_REGS;
	unsigned int reg;

	for (reg = 0; reg < EPTI_NR_REGS; reg++) {
		if (!(site->loaded & BIT(reg)))
			continue;
		builder->offset = site->load_offset[reg];
		append_template(builder, epti_loads + reg * length,
				epti_loads + (reg + 1) * length);
	}
}

/* No view maps the guest's VERW operand with certainty, so the stub ends with a copy. */
static struct builder start_exit_stub(u8 *code, u64 address, const struct epti_site *site)
{
	const size_t selector_offset = EPTI_EXIT_STUB_SIZE - sizeof(u16);

	memset(code, INT3, selector_offset);
	put_unaligned_le16(site->verw_selector, code + selector_offset);
	return (struct builder){
		.code = code, .address = address, .size = selector_offset,
		.target = address + selector_offset,
	};
}

/**
 * epti_build_exit() - Build an exit stub
 * @stub: receives the stub's description
 * @code: receives the machine code
 * @address: the guest-virtual address at which @code will run
 * @site: the return site
 * @area_from_gs: the entry area's offset from the kernel GS base
 *
 * Context: No lock is required.
 * Return: %false if the stub is too long or a displacement is out of range.
 */
bool epti_build_exit(struct epti_stub *stub, u8 *code, u64 address, const struct epti_site *site,
		     u64 area_from_gs)
{
	struct builder builder = start_exit_stub(code, address, site);

	builder.area = area_from_gs;
	builder.offset = site->frame_offset;

	if (site->kind == EPTI_IRETQ) {
		APPEND(&builder, iret_checks);
		append_loads(&builder, site);
		builder.offset = site->frame_offset;
		APPEND_BODY(&builder, stub, iret);
	} else {
		APPEND_BODY(&builder, stub, sysret);
	}

	if (site->verw)
		APPEND(&builder, verw);

	if (site->kind == EPTI_IRETQ)
		APPEND(&builder, iretq);
	else if (site->kind == EPTI_SYSRETQ)
		APPEND(&builder, sysretq);
	else if (site->kind == EPTI_SYSEXIT)
		APPEND(&builder, sysexit);
	else
		APPEND(&builder, sysretl);

	stub->guest_rip = site->address;
	stub->kind = site->kind == EPTI_IRETQ ? EPTI_STUB_IRET : EPTI_STUB_SYSRET;
	return !builder.failed;
}

/**
 * epti_build_clearing_exit() - Build a stub that adds VERW to a site
 * @stub: receives the stub's description
 * @code: receives the machine code
 * @address: the guest-virtual address at which @code will run
 * @site: a return site that starts with its SWAPGS
 *
 * The stub executes what the patch overwrites, and the guest's own code does the rest.
 * No tail reads the flags before it sets them, so VERW may change ZF.
 *
 * Context: No lock is required.
 * Return: %false if the overwritten code cannot be moved or a displacement is out of range.
 */
bool epti_build_clearing_exit(struct epti_stub *stub, u8 *code, u64 address,
			      const struct epti_site *site)
{
	struct builder builder = start_exit_stub(code, address, site);

	*stub = (struct epti_stub){ .guest_rip = site->address, .kind = EPTI_STUB_CLEARING };

	APPEND(&builder, verw);
	APPEND(&builder, swapgs);
	stub->swapped_offset = builder.length;

	append_code(&builder, site->next_code, site->next_length);
	stub->resume_offset = site->next_length ? builder.length : 0;

	builder.target = site->resume_address;
	APPEND(&builder, jump);
	return site->resume_address && !builder.failed;
}

/**
 * epti_build_dispatcher() - Build the code that jumps to the exit stub of a vCPU's group
 * @code: receives the machine code
 * @address: the guest-virtual address at which @code will run
 * @groups: the groups of vCPUs
 * @first_stub: the address of the first group's stub; the stubs are one page apart
 *
 * A dispatcher changes only the flags.
 *
 * Context: No lock is required.
 * Return: %false if a displacement is out of range.
 */
bool epti_build_dispatcher(u8 *code, u64 address, const struct epti_groups *groups,
			   u64 first_stub)
{
	struct builder builder = {
		.code = code, .address = address, .size = EPTI_EXIT_STUB_SIZE,
		.offset = groups->gs_copy_offset + sizeof(u32), .target = first_stub,
	};
	unsigned int group;

	memset(code, INT3, builder.size);

	for (group = 0; group + 1 < groups->count; group++) {
		builder.immediate = groups->gs_high[group];
		APPEND(&builder, group_test);
		builder.target += EPTI_PAGE_SIZE;
	}
	APPEND(&builder, jump);
	return !builder.failed;
}

/**
 * epti_build_jump() - Build a rel32 jump
 * @code: receives the machine code
 * @address: the guest-virtual address at which @code will run
 * @target: the jump's destination
 *
 * Context: No lock is required.
 * Return: %false if @target is out of range.
 */
bool epti_build_jump(u8 *code, u64 address, u64 target)
{
	struct builder builder = {
		.code = code, .address = address, .size = EPTI_JUMP_LENGTH, .target = target,
	};

	APPEND(&builder, jump);
	return !builder.failed;
}

/* The word of the entry stack that is @offset bytes from the entry area's address. */
static u64 get_stack_word(const struct epti_entry_area *area, int offset)
{
	return area->stack[EPTI_AREA_STACK_WORDS + offset / (int)sizeof(u64)];
}

/**
 * epti_recover_regs() - Recover the guest's registers from an interrupted stub
 * @stub: the stub
 * @offset: the offset of RIP in @stub
 * @area: the vCPU's entry area
 * @regs: the vCPU's registers on input, and the guest's on output
 *
 * An interrupt's RSP is unchanged until its frame has been moved.
 *
 * Context: No lock is required.
 */
void epti_recover_regs(const struct epti_stub *stub, unsigned int offset,
		       const struct epti_entry_area *area, struct epti_stub_regs *regs)
{
	bool is_call = stub->kind == EPTI_STUB_SYSCALL || stub->kind == EPTI_STUB_SYSRET;
	u64 rcx_or_r11 = get_stack_word(area, EPTI_AREA_CALL_OTHER);

	if (offset > stub->first_store_offset && offset < stub->restored_offset)
		regs->rax = is_call ? get_stack_word(area, EPTI_AREA_CALL_RAX) : area->rax;
	if (offset < stub->saved_offset)
		return;

	if (stub->kind == EPTI_STUB_SYSRET) {
		if (offset < stub->moved_offset)
			regs->rcx = regs->r11;
		regs->r11 = rcx_or_r11;
	} else if (offset < stub->restored_offset) {
		regs->rcx = is_call ? rcx_or_r11 : area->rcx;
	}

	if (!is_call && offset >= stub->moved_offset)
		regs->rsp = area->rsp;
}

/**
 * epti_get_exit_stub_page() - Choose the address of a site's exit stub
 * @region_va: the start of a range that is aligned to 16 MiB
 * @site_va: the site's address
 *
 * The jump at a site overwrites the start of the instruction after SWAPGS, to which an
 * NMI may still return.  The byte there is bits 23:16 of the jump's displacement, so
 * the page is chosen to make it an invalid opcode.
 *
 * Context: No lock is required.
 * Return: The address of a page in the range at @region_va.
 */
u64 epti_get_exit_stub_page(u64 region_va, u64 site_va)
{
	const u64 displacement = EPTI_INVALID_OPCODE << 16 | 0x8000;

	return region_va | ((site_va + displacement) & GENMASK_ULL(23, EPTI_PAGE_SHIFT));
}
