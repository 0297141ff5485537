/* SPDX-License-Identifier: GPL-2.0 */
/* Opcode constants and predicates for the kernel's instruction decoder. */
#ifndef __KVM_EPTI_OPCODES_H
#define __KVM_EPTI_OPCODES_H

#include <linux/types.h>
#include <asm/insn.h>

/* Two-byte opcodes have their escape in the high byte. */
enum opcode {
	OP_POP = 0x58,
	OP_INSB = 0x6c,
	OP_JCC_SHORT = 0x70,
	OP_GROUP1_IMM32 = 0x81,
	OP_GROUP1_IMM8 = 0x83,
	OP_MOV_LOAD = 0x8b,
	OP_NOP = 0x90,
	OP_LCALL = 0x9a,
	OP_RET_IMM = 0xc2,
	OP_RET = 0xc3,
	OP_MOV_IMM32 = 0xc7,
	OP_LRET_IMM = 0xca,
	OP_LRET = 0xcb,
	OP_INT3 = 0xcc,
	OP_IRET = 0xcf,
	OP_IN_IMM = 0xe4,
	OP_CALL = 0xe8,
	OP_JMP = 0xe9,
	OP_JMP_SHORT = 0xeb,
	OP_IN_DX = 0xec,
	OP_GROUP3_BYTE = 0xf6,
	OP_STI = 0xfb,
	OP_GROUP5 = 0xff,
	OP_GROUP6 = 0x0f00,
	OP_GROUP7 = 0x0f01,
	OP_SYSRET = 0x0f07,
	OP_UD2 = 0x0f0b,
	OP_NOPL = 0x0f1f,
	OP_MOV_TO_CR = 0x0f22,
	OP_SYSEXIT = 0x0f35,
	OP_JCC = 0x0f80,
	OP_OTHER = 0xffff,
};

/* Values of the ModR/M byte's reg field, which selects the operation within a group. */
#define GROUP1_ADD	0
#define GROUP1_SUB	5
#define GROUP3_TEST	0
#define GROUP5_CALL	2
#define GROUP5_LCALL	3
#define GROUP5_JMP	4
#define GROUP5_LJMP	5
#define GROUP5_PUSH	6
#define GROUP6_VERW	5

static inline unsigned int get_opcode(struct insn *insn)
{
	/* The decoder decodes UD2 and "kvm" or "xen" as a prefix. */
	if (insn->emulate_prefix_size)
		return OP_UD2;
	if (insn->vex_prefix.nbytes || insn_is_rex2(insn) || insn->opcode.nbytes > 2)
		return OP_OTHER;
	if (insn->opcode.nbytes == 2)
		return insn->opcode.bytes[0] << 8 | insn->opcode.bytes[1];
	return insn->opcode.bytes[0];
}

static inline unsigned int get_modrm_reg(const struct insn *insn)
{
	return X86_MODRM_REG(insn->modrm.value);
}

static inline bool is_jmp(unsigned int opcode)
{
	return opcode == OP_JMP || opcode == OP_JMP_SHORT;
}

static inline bool is_jcc(unsigned int opcode)
{
	return (opcode & ~0xf) == OP_JCC_SHORT || (opcode & ~0xf) == OP_JCC;
}

static inline bool is_cr3_load(struct insn *insn)
{
	return get_opcode(insn) == OP_MOV_TO_CR && get_modrm_reg(insn) == 3;
}

/* Whether execution cannot continue at the next instruction. */
static inline bool ends_block(struct insn *insn)
{
	switch (get_opcode(insn)) {
	case OP_JMP:
	case OP_JMP_SHORT:
	case OP_RET:
	case OP_RET_IMM:
	case OP_LRET:
	case OP_LRET_IMM:
	case OP_IRET:
	case OP_SYSRET:
	case OP_SYSEXIT:
	case OP_INT3:
	case OP_UD2:
		return true;
	case OP_GROUP5:
		return get_modrm_reg(insn) == GROUP5_JMP || get_modrm_reg(insn) == GROUP5_LJMP;
	default:
		return false;
	}
}

#endif
