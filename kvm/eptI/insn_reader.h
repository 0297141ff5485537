/* SPDX-License-Identifier: GPL-2.0 */
/* Decoding of a guest kernel's instructions.  This also builds in user space. */
#ifndef __KVM_EPTI_INSN_READER_H
#define __KVM_EPTI_INSN_READER_H

#include "opcodes.h"
#include "scan.h"

/* Start from a zeroed struct, and reuse it for the following instructions. */
struct epti_insn {
	struct insn insn;
	u8 bytes[EPTI_MAX_INSN_LENGTH];
	u64 address, next;
	unsigned int opcode;

	/* The last page that was decoded, cached to avoid a page walk for each instruction. */
	u64 page, page_gpa;
};

static inline u8 epti_get_rex(const struct epti_insn *decoded)
{
	return decoded->insn.rex_prefix.value;
}

static inline u64 epti_get_branch_target(const struct epti_insn *decoded)
{
	return decoded->next + decoded->insn.immediate.value;
}

/* Only the form with a memory operand clears the CPU buffers. */
static inline bool epti_is_verw(const struct epti_insn *decoded)
{
	return decoded->opcode == OP_GROUP6 && get_modrm_reg(&decoded->insn) == GROUP6_VERW &&
	       X86_MODRM_MOD(decoded->insn.modrm.value) != 3;
}

/* Append @address to @addresses, unless it is there already or *@count is @capacity. */
static inline void epti_add_unique_address(u64 *addresses, unsigned int *count,
					   unsigned int capacity, u64 address)
{
	unsigned int i;

	for (i = 0; i < *count; i++) {
		if (addresses[i] == address)
			return;
	}
	if (i < capacity)
		addresses[(*count)++] = address;
}

bool epti_decode_insn(const struct epti_addr_space *space, u64 address, struct epti_insn *decoded);
u64 epti_get_jump_target(const struct epti_insn *decoded);

#endif
