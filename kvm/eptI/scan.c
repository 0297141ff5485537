// SPDX-License-Identifier: GPL-2.0
#include <linux/hash.h>
#include <linux/kernel.h>
#include <linux/string.h>

#include "insn_reader.h"
#include "scan.h"

/* Linux's entry code has about 3,000 instructions, and its longest tail 22. */
#define INSN_BUDGET	32768
#define TAIL_BUDGET	64

#define REG_RSP		4
#define FRAME_CS	8
#define FRAME_SS	32
#define SELECTOR_RPL	3
#define SELECTOR_LDT	4

#define PREFIX_LOCK	0xf0
#define MODRM_SWAPGS	0xf8
#define SIB_RSP_ALONE	0x24
#define CC_ZERO		4
#define CC_NOT_ZERO	5

/* A NOP may have any prefix except LOCK, which raises #UD. */
static bool is_nop(const struct epti_insn *decoded)
{
	const struct insn_field *prefixes = &decoded->insn.prefixes;

	return (decoded->opcode == OP_NOPL ||
		(decoded->opcode == OP_NOP && !epti_get_rex(decoded))) &&
	       !memchr(prefixes->bytes, PREFIX_LOCK, sizeof(prefixes->bytes));
}

static bool is_swapgs(const struct epti_insn *decoded)
{
	return decoded->opcode == OP_GROUP7 && decoded->insn.modrm.value == MODRM_SWAPGS &&
	       decoded->insn.length == EPTI_SWAPGS_LENGTH;
}

static bool is_return(const struct epti_insn *decoded)
{
	return decoded->opcode == OP_SYSRET || decoded->opcode == OP_IRET ||
	       decoded->opcode == OP_SYSEXIT;
}

static enum epti_return get_return_kind(const struct epti_insn *decoded)
{
	if (decoded->opcode == OP_IRET)
		return EPTI_IRETQ;
	if (decoded->opcode == OP_SYSEXIT)
		return EPTI_SYSEXIT;
	return X86_REX_W(epti_get_rex(decoded)) ? EPTI_SYSRETQ : EPTI_SYSRETL;
}

/* Whether the memory operand is disp(%rsp). */
static bool addresses_stack(const struct epti_insn *decoded)
{
	return decoded->insn.sib.nbytes && decoded->insn.sib.value == SIB_RSP_ALONE &&
	       !X86_REX_B(epti_get_rex(decoded)) && !X86_REX_X(epti_get_rex(decoded));
}

/*
 * A tail may branch on the frame's CS and SS.  It is followed as a return to
 * user mode with SS in the GDT; the stub tests the same conditions, and the guest's code
 * handles any other return.
 */
struct tail {
	struct epti_site *site;
	s64 rsp;
	s64 cs_test_offset, ss_test_offset;
	/* The assumed result of the preceding TEST, as a condition code, or 0. */
	unsigned int condition;
};

#define NOT_TESTED	(-1)

static bool follow_load(struct tail *tail, unsigned int reg, s64 offset)
{
	tail->site->loaded |= BIT(reg);
	tail->site->load_offset[reg] = offset;
	return reg != REG_RSP && offset >= 0 && offset < (s64)EPTI_PAGE_SIZE;
}

static bool follow_test(struct tail *tail, const struct epti_insn *decoded)
{
	s64 offset = tail->rsp + decoded->insn.displacement.value, *test_offset;

	if (get_modrm_reg(&decoded->insn) != GROUP3_TEST || !addresses_stack(decoded) || offset < 0)
		return false;

	if (decoded->insn.immediate.value == SELECTOR_RPL) {
		test_offset = &tail->cs_test_offset;
		tail->condition = CC_NOT_ZERO;
	} else if (decoded->insn.immediate.value == SELECTOR_LDT) {
		test_offset = &tail->ss_test_offset;
		tail->condition = CC_ZERO;
	} else {
		return false;
	}

	if (*test_offset != NOT_TESTED && *test_offset != offset)
		return false;
	*test_offset = offset;
	return true;
}

static bool follow_stack_adjustment(struct tail *tail, const struct epti_insn *decoded)
{
	if (!X86_REX_W(epti_get_rex(decoded)) || X86_REX_B(epti_get_rex(decoded)) ||
	    X86_MODRM_MOD(decoded->insn.modrm.value) != 3 ||
	    X86_MODRM_RM(decoded->insn.modrm.value) != REG_RSP)
		return false;

	if (get_modrm_reg(&decoded->insn) == GROUP1_ADD)
		tail->rsp += decoded->insn.immediate.value;
	else if (get_modrm_reg(&decoded->insn) == GROUP1_SUB)
		tail->rsp -= decoded->insn.immediate.value;
	else
		return false;
	return true;
}

static bool follow_verw(struct tail *tail, const struct epti_addr_space *space,
			struct epti_insn *decoded)
{
	struct epti_site *site = tail->site;

	site->verw = true;
	return epti_is_verw(decoded) && insn_rip_relative(&decoded->insn) &&
	       epti_read_virtual(space, decoded->next + decoded->insn.displacement.value,
				 &site->verw_selector, sizeof(u16)) == sizeof(u16);
}

/* Add one instruction to the summary, and point decoded->next at its successor. */
static bool follow_instruction(struct tail *tail, const struct epti_addr_space *space,
			       struct epti_insn *decoded)
{
	unsigned int condition = tail->condition;

	tail->condition = 0;

	if (is_nop(decoded))
		return true;
	if (decoded->insn.prefixes.nbytes)
		return false;

	if (is_jmp(decoded->opcode)) {
		decoded->next = epti_get_branch_target(decoded);
		return true;
	}

	if (is_jcc(decoded->opcode)) {
		unsigned int jcc_condition = decoded->opcode & 0xf;

		if (jcc_condition == condition)
			decoded->next = epti_get_branch_target(decoded);
		return condition && (jcc_condition == CC_ZERO || jcc_condition == CC_NOT_ZERO);
	}

	if ((decoded->opcode & ~7) == OP_POP) {
		tail->rsp += sizeof(u64);
		return follow_load(tail,
				   (decoded->opcode & 7) |
					   (X86_REX_B(epti_get_rex(decoded)) ? 8 : 0),
				   tail->rsp - sizeof(u64));
	}

	switch (decoded->opcode) {
	case OP_MOV_LOAD:
		return X86_REX_W(epti_get_rex(decoded)) && addresses_stack(decoded) &&
		       follow_load(tail,
				   get_modrm_reg(&decoded->insn) |
					   (X86_REX_R(epti_get_rex(decoded)) ? 8 : 0),
				   tail->rsp + decoded->insn.displacement.value);
	case OP_GROUP1_IMM8:
	case OP_GROUP1_IMM32:
		return follow_stack_adjustment(tail, decoded);
	case OP_GROUP3_BYTE:
		return follow_test(tail, decoded);
	case OP_GROUP6:
		return follow_verw(tail, space, decoded);
	default:
		return false;
	}
}

static bool finish_tail(struct tail *tail, const struct epti_insn *decoded)
{
	struct epti_site *site = tail->site;

	if (decoded->insn.prefixes.nbytes || tail->rsp < 0 || tail->rsp >= (s64)EPTI_PAGE_SIZE)
		return false;

	site->kind = get_return_kind(decoded);
	if (site->kind == EPTI_SYSEXIT)
		return false;
	if (site->kind != EPTI_IRETQ)
		return !tail->rsp && !site->loaded && tail->cs_test_offset == NOT_TESTED &&
		       tail->ss_test_offset == NOT_TESTED;

	site->frame_offset = tail->rsp;
	return X86_REX_W(epti_get_rex(decoded)) &&
	       (tail->cs_test_offset == NOT_TESTED ||
		tail->cs_test_offset == tail->rsp + FRAME_CS) &&
	       (tail->ss_test_offset == NOT_TESTED || tail->ss_test_offset == tail->rsp + FRAME_SS);
}

static bool record_page(struct epti_site *site, u64 address)
{
	u64 page = address & ~(EPTI_PAGE_SIZE - 1);
	unsigned int i;

	for (i = 0; i < site->nr_pages; i++) {
		if (site->pages[i] == page)
			return true;
	}
	if (site->nr_pages == EPTI_MAX_TAIL_PAGES)
		return false;

	site->pages[site->nr_pages++] = page;
	return true;
}

/* The exit to a 32-bit process in Linux before 4.2: STI directly after the SWAPGS, then SYSEXIT. */
static bool summarize_sysexit(const struct epti_addr_space *space, struct epti_insn *decoded,
			      struct epti_site *site)
{
	static const u8 code[] = { OP_STI, OP_SYSEXIT >> 8, OP_SYSEXIT & 0xff };

	site->kind = EPTI_SYSEXIT;
	site->next_length = epti_read_virtual(space, decoded->address, site->next_code,
					      sizeof(code));
	return site->next_length == sizeof(code) && !memcmp(site->next_code, code, sizeof(code)) &&
	       record_page(site, decoded->address + sizeof(code) - 1);
}

/* Record how a stub can execute @decoded, the instruction after the SWAPGS, and continue. */
static void record_next_insn(struct epti_site *site, const struct epti_insn *decoded)
{
	if (is_jmp(decoded->opcode)) {
		site->resume_address = epti_get_branch_target(decoded);
	} else if (decoded->opcode != OP_IRET && !epti_is_verw(decoded)) {
		site->resume_address = decoded->next;
		site->next_length = decoded->insn.length;
		memcpy(site->next_code, decoded->bytes, site->next_length);
	}
}

/*
 * Decode the SWAPGS at the start of a site.  RHEL has a VERW before it, whose operand is
 * on the same page and so cannot be read once that page is patched.
 */
static bool follow_site_start(struct tail *tail, const struct epti_addr_space *space,
			      struct epti_insn *decoded)
{
	if (!epti_decode_insn(space, tail->site->address, decoded))
		return false;
	if (epti_is_verw(decoded) &&
	    (!follow_instruction(tail, space, decoded) ||
	     !epti_decode_insn(space, decoded->next, decoded)))
		return false;

	return is_swapgs(decoded) && record_page(tail->site, decoded->next - 1);
}

static bool summarize_tail(const struct epti_addr_space *space, u64 address, struct epti_site *site,
			   unsigned int *budget)
{
	struct tail tail = { .site = site,
			     .cs_test_offset = NOT_TESTED,
			     .ss_test_offset = NOT_TESTED };
	struct epti_insn decoded = {};
	int nr_insns;

	memset(site, 0, sizeof(*site));
	site->address = address;
	record_page(site, address);
	if (!follow_site_start(&tail, space, &decoded))
		return false;

	for (nr_insns = 0; nr_insns < TAIL_BUDGET && *budget; nr_insns++) {
		--*budget;
		if (!epti_decode_insn(space, decoded.next, &decoded) ||
		    !record_page(site, decoded.address) || !record_page(site, decoded.next - 1))
			return false;

		if (!nr_insns) {
			record_next_insn(site, &decoded);
			if (decoded.opcode == OP_STI)
				return summarize_sysexit(space, &decoded, site);

			/* The patch covers two more bytes, and traps only a jump to the first. */
			if (decoded.insn.length < 2)
				return false;
		}

		if (is_return(&decoded))
			return finish_tail(&tail, &decoded);
		if (!follow_instruction(&tail, space, &decoded))
			return false;
	}
	return false;
}

/* Returns whether @scan has a site at @address. */
static bool try_add_site(struct epti_scan *scan, const struct epti_addr_space *space, u64 address,
			 unsigned int *budget)
{
	unsigned int i;

	for (i = 0; i < scan->nr_sites; i++) {
		if (scan->sites[i].address == address)
			return true;
	}
	if (i == EPTI_MAX_SITES || !summarize_tail(space, address, &scan->sites[i], budget))
		return false;

	scan->nr_sites++;
	return true;
}

/* Returns the hash bucket of the block at @address, which holds 0 if @scan has no such block. */
static u16 *find_block(struct epti_scan *scan, u64 address)
{
	unsigned int i = hash_64(address, EPTI_BLOCK_BITS + 1);

	while (scan->block_indexes[i] && scan->blocks[scan->block_indexes[i] - 1] != address)
		i = (i + 1) % ARRAY_SIZE(scan->block_indexes);
	return &scan->block_indexes[i];
}

/**
 * epti_scan_add() - Add a basic block to a scan
 * @scan: the scan of the entry code
 * @address: the block's guest-virtual address
 *
 * Context: No lock is required.
 */
void epti_scan_add(struct epti_scan *scan, u64 address)
{
	u16 *bucket = find_block(scan, address);

	if (!*bucket && scan->nr_blocks < EPTI_MAX_BLOCKS) {
		scan->blocks[scan->nr_blocks++] = address;
		*bucket = scan->nr_blocks;
	}
}

/**
 * epti_scan_run() - Decode the code that is reachable from a scan's blocks
 * @scan: the scan of the entry code
 * @space: the guest address space
 *
 * Calls are not followed: they lead into the rest of the kernel, and return.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 */
void epti_scan_run(struct epti_scan *scan, const struct epti_addr_space *space)
{
	unsigned int budget = INSN_BUDGET, block;
	struct epti_insn decoded = {};

	for (block = 0; block < scan->nr_blocks; block++) {
		bool after_site_verw = false;

		decoded.next = scan->blocks[block];

		while (budget && epti_decode_insn(space, decoded.next, &decoded)) {
			u64 jump_target = epti_get_jump_target(&decoded);

			budget--;

			if (after_site_verw)
				after_site_verw = false;
			else if (is_swapgs(&decoded))
				try_add_site(scan, space, decoded.address, &budget);
			else if (epti_is_verw(&decoded))
				after_site_verw =
					try_add_site(scan, space, decoded.address, &budget);
			else if (jump_target)
				epti_scan_add(scan, jump_target);
			else if (is_cr3_load(&decoded.insn))
				epti_add_unique_address(scan->cr3_loads, &scan->nr_cr3_loads,
							EPTI_MAX_CR3_LOADS, decoded.address);
			else if (is_return(&decoded))
				scan->returns |= BIT(get_return_kind(&decoded));

			/* Code that falls through to another block is decoded with that block. */
			if (ends_block(&decoded.insn) || *find_block(scan, decoded.next))
				break;
		}
	}

	/* Assume that code which was not decoded loads CR3. */
	scan->incomplete = !budget || scan->nr_blocks == EPTI_MAX_BLOCKS;
	scan->switches_cr3 = scan->nr_cr3_loads || scan->incomplete;
	scan->incomplete |= scan->nr_sites == EPTI_MAX_SITES ||
			    scan->nr_cr3_loads == EPTI_MAX_CR3_LOADS;
}

/**
 * epti_sites_cover_returns() - Check whether a scan has a site for each kind of return
 * @scan: the scan of the entry code
 *
 * Context: No lock is required.
 * Return: %true if @scan is complete, and has a site for system calls, for interrupts and
 *	   for each other kind of return that the code contains.
 */
bool epti_sites_cover_returns(const struct epti_scan *scan)
{
	unsigned int uncovered_returns = scan->returns | EPTI_REQUIRED_RETURNS, i;

	for (i = 0; i < scan->nr_sites; i++)
		uncovered_returns &= ~BIT(scan->sites[i].kind);
	return !uncovered_returns && !scan->incomplete;
}

/**
 * epti_is_cr3_load_at() - Decode a CR3 load again
 * @space: the guest address space
 * @address: the instruction's guest-virtual address
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if the instruction is kernel code that loads CR3.
 */
bool epti_is_cr3_load_at(const struct epti_addr_space *space, u64 address)
{
	struct epti_insn decoded = {};

	return epti_decode_insn(space, address, &decoded) && is_cr3_load(&decoded.insn);
}

/**
 * epti_site_valid() - Decode a site again
 * @space: the guest address space
 * @site: the return site
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if the guest's code still matches @site.
 */
bool epti_site_valid(const struct epti_addr_space *space, const struct epti_site *site)
{
	unsigned int budget = TAIL_BUDGET;
	struct epti_site current_site;

	return summarize_tail(space, site->address, &current_site, &budget) &&
	       !memcmp(&current_site, site, sizeof(current_site));
}
