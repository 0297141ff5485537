/* SPDX-License-Identifier: GPL-2.0 */
/* Classification of the access with which an instruction caused an EPT violation. */
#ifndef __KVM_EPTI_ACCESS_H
#define __KVM_EPTI_ACCESS_H

#include "scan.h"

enum epti_access {
	EPTI_ACCESS_READ,
	EPTI_ACCESS_WRITE,
	EPTI_ACCESS_FETCH,
	EPTI_ACCESS_FAR_CALL,	/* a read, unless the call goes through a gate */
	EPTI_ACCESS_PORT_IO,
	EPTI_ACCESS_STRING_IO,
};

struct epti_instruction {
	/* The first @length bytes are valid, and are on pages that the process may execute. */
	u8 code[EPTI_MAX_INSN_LENGTH];
	size_t length;
	bool is_64bit;

	/* These registers identify the operand, if the instruction has two memory operands. */
	u64 rip, rsp, rsi, rdi;
};

enum epti_access epti_classify_access(const struct epti_instruction *instruction, u64 va);

#endif
