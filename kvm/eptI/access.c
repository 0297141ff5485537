// SPDX-License-Identifier: GPL-2.0
/*
 * An EPT violation in a page walk does not distinguish reads from writes, but the
 * error code of the #PF must.  The opcodes below are from the SDM's appendix A.
 */
#include <linux/kernel.h>

#include "access.h"
#include "opcodes.h"

#define PREFIX_OPERAND_SIZE	0x66
#define PREFIX_REPNE		0xf2
#define PREFIX_REP		0xf3

/* The maximum push size of any instruction except ENTER: a far call's CS and RIP. */
#define MAX_PUSH_SIZE		16

enum opcode_map { MAP_ONE_BYTE, MAP_0F, MAP_0F38, MAP_0F3A };

struct operation {
	const struct epti_instruction *instruction;
	u64 va;
	enum opcode_map map;
	u8 opcode, reg, prefix;
	bool vex;
};

static bool is_push_address(const struct operation *op)
{
	return op->instruction->rsp - 1 - op->va < MAX_PUSH_SIZE;
}

static bool is_within_word(u64 va, u64 start)
{
	return va - start < sizeof(u64);
}

/* Whether the ModR/M byte's reg field is in the set @regs. */
static bool is_reg_in_set(const struct operation *op, u8 regs)
{
	return regs & BIT(op->reg);
}

static bool one_byte_opcode_writes(const struct operation *op)
{
	const struct epti_instruction *instruction = op->instruction;

	switch (op->opcode) {
	case 0x00 ... 0x37:	/* ADD to XOR, with a memory destination */
		return op->opcode % 8 < 2;
	case 0x50 ... 0x57:	/* PUSH */
	case 0x68:
	case 0x6a:
	case 0x86 ... 0x89:	/* XCHG, MOV */
	case 0x8c:
	case 0x9c:		/* PUSHF */
	case 0xa2 ... 0xa3:	/* MOV */
	case 0xaa ... 0xab:	/* STOS */
	case 0xc0 ... 0xc1:	/* shifts */
	case 0xc6 ... 0xc8:	/* MOV, ENTER */
	case 0xd0 ... 0xd3:	/* shifts */
	case OP_CALL:
		return true;
	case 0x80 ... 0x83:	/* group 1, except CMP */
		return !is_reg_in_set(op, BIT(7));
	case 0x8f:		/* POP reads the stack first */
		return !is_within_word(op->va, instruction->rsp);
	case 0xa4 ... 0xa5:	/* MOVS reads its source first */
		return is_within_word(op->va, instruction->rdi) &&
		       !is_within_word(op->va, instruction->rsi);
	case 0xd9:		/* x87 stores */
		return is_reg_in_set(op, BIT(2) | BIT(3) | BIT(6) | BIT(7));
	case 0xdb:
		return is_reg_in_set(op, BIT(1) | BIT(2) | BIT(3) | BIT(7));
	case 0xdd:
	case 0xdf:
		return is_reg_in_set(op, BIT(1) | BIT(2) | BIT(3) | BIT(6) | BIT(7));
	case 0xf6 ... 0xf7:	/* NOT, NEG */
		return is_reg_in_set(op, BIT(2) | BIT(3));
	case 0xfe ... OP_GROUP5:	/* INC, DEC; CALL and PUSH read their operand first */
		return is_reg_in_set(op, BIT(0) | BIT(1)) ||
		       (is_reg_in_set(op,
				      BIT(GROUP5_CALL) | BIT(GROUP5_LCALL) | BIT(GROUP5_PUSH)) &&
			is_push_address(op));
	default:
		return false;
	}
}

static bool map_0f_opcode_writes(const struct operation *op)
{
	switch (op->opcode) {
	case 0x11:		/* MOVUPS, MOVLPS, MOVHPS, MOVAPS, MOVNTPS */
	case 0x13:
	case 0x17:
	case 0x29:
	case 0x2b:
	case 0x7f:		/* MOVDQA */
	case 0xa0:		/* PUSH, SHLD, PUSH, BTS, SHRD */
	case 0xa4 ... 0xa5:
	case 0xa8:
	case 0xab ... 0xad:
	case 0xb0 ... 0xb1:	/* CMPXCHG, BTR, BTC, XADD, MOVNTI */
	case 0xb3:
	case 0xbb:
	case 0xc0 ... 0xc1:
	case 0xc3:
	case 0xd6:		/* MOVQ, MOVNTDQ, MASKMOVDQU */
	case 0xe7:
	case 0xf7:
		return true;
	case 0x00:		/* SLDT, STR */
		return is_reg_in_set(op, BIT(0) | BIT(1));
	case 0x01:		/* SGDT, SIDT, SMSW */
		return is_reg_in_set(op, BIT(0) | BIT(1) | BIT(4));
	case 0x1b:		/* BNDSTX, BNDMOV */
		return op->prefix != PREFIX_REP && op->prefix != PREFIX_REPNE;
	case 0x7e:		/* MOVD, or with REP the load MOVQ */
		return op->prefix != PREFIX_REP;
	case 0x90 ... 0x9f:	/* SETcc, or with VEX the load and the store of KMOV */
		return !op->vex || op->opcode == 0x91;
	case 0xae:		/* FXSAVE, STMXCSR, XSAVE; XSAVEOPT but not CLWB */
		return is_reg_in_set(op, BIT(0) | BIT(3) | BIT(4)) ||
		       (is_reg_in_set(op, BIT(6)) && op->prefix != PREFIX_OPERAND_SIZE);
	case 0xba:		/* BTS, BTR, BTC */
		return is_reg_in_set(op, BIT(5) | BIT(6) | BIT(7));
	case 0xc7:		/* CMPXCHG8B, XSAVEC */
		return is_reg_in_set(op, BIT(1) | BIT(4));
	default:
		return false;
	}
}

static bool map_0f38_opcode_writes(const struct operation *op)
{
	switch (op->opcode) {
	case 0x2e ... 0x2f:	/* masked stores, compressions and scatters */
	case 0x63:
	case 0x8a ... 0x8b:
	case 0x8e:
	case 0xa0 ... 0xa3:
		return true;
	case 0x10 ... 0x15:	/* narrowing VPMOV */
	case 0x20 ... 0x25:
	case 0x30 ... 0x35:
		return op->prefix == PREFIX_REP;
	case 0xf1:		/* MOVBE, or with REPNE the load CRC32 */
		return op->prefix != PREFIX_REPNE;
	default:
		return false;
	}
}

static bool map_0f3a_opcode_writes(const struct operation *op)
{
	switch (op->opcode) {
	case 0x14 ... 0x17:	/* extractions, and VCVTPS2PH */
	case 0x19:
	case 0x1b:
	case 0x1d:
	case 0x39:
	case 0x3b:
		return true;
	default:
		return false;
	}
}

static bool operation_writes(const struct operation *op)
{
	switch (op->map) {
	case MAP_ONE_BYTE:
		return one_byte_opcode_writes(op);
	case MAP_0F:
		return map_0f_opcode_writes(op);
	case MAP_0F38:
		return map_0f38_opcode_writes(op);
	case MAP_0F3A:
		return map_0f3a_opcode_writes(op);
	default:
		return false;
	}
}

static void fill_operation(struct operation *op, struct insn *insn)
{
	static const u8 vex_prefixes[] = { 0, PREFIX_OPERAND_SIZE, PREFIX_REP, PREFIX_REPNE };

	op->vex = insn->vex_prefix.nbytes;
	op->opcode = insn->opcode.bytes[insn->opcode.nbytes - 1];
	op->reg = get_modrm_reg(insn);
	op->prefix = op->vex ? vex_prefixes[insn_vex_p_bits(insn)] : insn->prefixes.bytes[3];

	if (op->vex)
		op->map = insn_vex_m_bits(insn);
	else if (insn->opcode.nbytes == 3)
		op->map = insn->opcode.bytes[1] == 0x38 ? MAP_0F38 : MAP_0F3A;
	else
		op->map = insn->opcode.nbytes == 2 ? MAP_0F : MAP_ONE_BYTE;
}

/**
 * epti_classify_access() - Classify an instruction's access to an address
 * @instruction: the instruction and its registers
 * @va: the guest-virtual address
 *
 * Context: No lock is required.
 * Return: The kind of access; EPTI_ACCESS_READ if decoding fails.
 */
enum epti_access epti_classify_access(const struct epti_instruction *instruction, u64 va)
{
	struct operation op = { .instruction = instruction, .va = va };
	unsigned int opcode;
	struct insn insn;

	if (insn_decode(&insn, instruction->code, instruction->length,
			instruction->is_64bit ? INSN_MODE_64 : INSN_MODE_32))
		return va == instruction->rip + instruction->length ? EPTI_ACCESS_FETCH :
								      EPTI_ACCESS_READ;

	/* Each group of four opcodes has IN and OUT, for a byte and for a word. */
	opcode = get_opcode(&insn);
	if ((opcode & ~3) == OP_INSB)
		return EPTI_ACCESS_STRING_IO;
	if ((opcode & ~3) == OP_IN_IMM || (opcode & ~3) == OP_IN_DX)
		return EPTI_ACCESS_PORT_IO;

	fill_operation(&op, &insn);
	if (operation_writes(&op))
		return EPTI_ACCESS_WRITE;
	if (opcode == OP_LCALL || (opcode == OP_GROUP5 && op.reg == GROUP5_LCALL))
		return EPTI_ACCESS_FAR_CALL;
	return EPTI_ACCESS_READ;
}
