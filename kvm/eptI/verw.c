// SPDX-License-Identifier: GPL-2.0
/*
 * From 2019 to 2024, Linux executed VERW in a C function that its entry code calls before
 * each return to user mode.  A static key skips the instruction if the mitigation is
 * disabled, so it is reachable exactly if the mitigation is enabled.
 */
#include "insn_reader.h"
#include "verw.h"

#define MAX_CALL_DEPTH		4
#define FUNCTION_INSN_BUDGET	1024

static void add_address(struct epti_address_queue *queue, u64 address)
{
	epti_add_unique_address(queue->addresses, &queue->count, EPTI_MAX_ADDRESSES, address);
}

/* A VERW that a conditional branch selects depends on a variable, and may never run. */
static bool is_unconditional_verw(const struct epti_insn *decoded, unsigned int previous_opcode)
{
	return epti_is_verw(decoded) && !is_jcc(previous_opcode);
}

static bool starts_with_verw(const struct epti_addr_space *space, u64 address)
{
	struct epti_insn decoded = {};

	return epti_decode_insn(space, address, &decoded) && epti_is_verw(&decoded);
}

/* Search the function at @address, and add its callees to @search->functions. */
static bool search_function(struct epti_verw_search *search, const struct epti_addr_space *space,
			    u64 address)
{
	unsigned int budget = FUNCTION_INSN_BUDGET, block, previous_opcode;
	struct epti_insn decoded = {};
	u64 target;

	search->blocks.count = 0;
	add_address(&search->blocks, address);

	for (block = 0; block < search->blocks.count; block++) {
		decoded.next = search->blocks.addresses[block];
		previous_opcode = OP_JMP;

		while (budget && epti_decode_insn(space, decoded.next, &decoded)) {
			budget--;
			if (is_unconditional_verw(&decoded, previous_opcode))
				return true;

			target = epti_get_jump_target(&decoded);
			if (target && !(is_jcc(decoded.opcode) && starts_with_verw(space, target)))
				add_address(&search->blocks, target);
			else if (decoded.opcode == OP_CALL)
				add_address(&search->functions, epti_get_branch_target(&decoded));

			if (ends_block(&decoded.insn))
				break;
			previous_opcode = decoded.opcode;
		}
	}
	return false;
}

/**
 * epti_find_verw() - Search entry code and the functions that it calls for a VERW
 * @search: scratch memory
 * @space: the guest kernel's address space
 * @entry_point: the address of a system call handler
 *
 * The search is breadth-first, so its limits omit the deepest calls.  It does not follow
 * indirect calls, and so stays out of the system calls themselves.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if a VERW is reachable, and no variable selects it.
 */
bool epti_find_verw(struct epti_verw_search *search, const struct epti_addr_space *space,
		    u64 entry_point)
{
	unsigned int depth, index = 0, depth_end;

	search->functions.count = 0;
	add_address(&search->functions, entry_point);

	for (depth = 0; depth <= MAX_CALL_DEPTH; depth++) {
		for (depth_end = search->functions.count; index < depth_end; index++) {
			if (search_function(search, space, search->functions.addresses[index]))
				return true;
		}
	}
	return false;
}
