// SPDX-License-Identifier: GPL-2.0
#include "cpu.h"

#define REX_B		1
#define REX_X		2
#define REX_R		4
#define REX_W		8

struct instruction {
	struct cpu *cpu;
	u8 rex;
	bool has_gs_prefix, has_other_prefix;

	/* From the ModR/M byte. */
	u8 modrm;
	unsigned int reg, rm;
	bool in_memory, rip_relative;
	u64 address;
};

static u64 hash_word(u64 value)
{
	value = (value + 1) * 0x9e3779b97f4a7c15;
	return value ^ value >> 29;
}

struct cpu make_cpu(u64 rip)
{
	struct cpu cpu = { .rip = rip, .view = EPTI_EPTP_KERNEL };
	int reg;

	for (reg = 0; reg < EPTI_NR_REGS; reg++)
		cpu.reg[reg] = hash_word(reg);
	return cpu;
}

u64 cpu_read_word(const struct cpu *cpu, u64 address)
{
	unsigned int i = cpu->nr_stores;

	while (i--) {
		if (cpu->stores[i].address == address)
			return cpu->stores[i].value;
	}
	return hash_word(address);
}

void cpu_write_word(struct cpu *cpu, u64 address, u64 value)
{
	CHECK(cpu->nr_stores < CPU_MAX_STORES);
	cpu->stores[cpu->nr_stores].address = address;
	cpu->stores[cpu->nr_stores++].value = value;
}

static void check_mapped(struct cpu *cpu, u64 address)
{
	CHECK(cpu->view == EPTI_EPTP_KERNEL || address / PAGE == cpu->area / PAGE);
}

static u64 load_word(struct cpu *cpu, u64 address)
{
	check_mapped(cpu, address);
	cpu->buffers_clear = false;
	return cpu_read_word(cpu, address);
}

static void store_word(struct cpu *cpu, u64 address, u64 value)
{
	check_mapped(cpu, address);
	cpu->buffers_clear = false;
	cpu_write_word(cpu, address, value);
}

static u8 read_text_byte(const struct cpu *cpu, u64 address)
{
	u8 byte;

	if (address - cpu->stub_address < cpu->stub_size)
		return cpu->stub[address - cpu->stub_address];

	CHECK(!cpu->stub);
	CHECK_EQ(epti_read_virtual(&guest.space, address, &byte, 1), 1);
	return byte;
}

/* Returns the next @size bytes of the instruction, sign-extended. */
static u64 fetch_bytes(struct cpu *cpu, int size)
{
	u64 value = 0, sign_bit = BIT_ULL(8 * size - 1);
	int i;

	for (i = 0; i < size; i++)
		value |= (u64)read_text_byte(cpu, cpu->rip++) << 8 * i;
	cpu->instruction_end = cpu->rip;
	return (value ^ sign_bit) - sign_bit;
}

static u8 fetch_opcode(struct instruction *insn)
{
	static const u8 legacy_prefixes[] = {
		0x26, 0x2e, 0x36, 0x3e, 0x64, 0x66, 0x67, 0xf2, 0xf3,
	};

	for (;;) {
		u8 byte = fetch_bytes(insn->cpu, 1);

		if ((byte & 0xf0) == 0x40) {
			insn->rex = byte;
			continue;
		}

		if (byte == 0x65)
			insn->has_gs_prefix = true;
		else if (memchr(legacy_prefixes, byte, sizeof(legacy_prefixes)))
			insn->has_other_prefix = true;
		else
			return byte;
		insn->rex = 0;
	}
}

static unsigned int extend_register(const struct instruction *insn, unsigned int field, u8 rex_bit)
{
	return (field & 7) | (insn->rex & rex_bit ? 8 : 0);
}

static void fetch_modrm(struct instruction *insn)
{
	struct cpu *cpu = insn->cpu;
	unsigned int mod, base;

	insn->modrm = fetch_bytes(cpu, 1);
	mod = insn->modrm >> 6;
	insn->reg = extend_register(insn, insn->modrm >> 3, REX_R);
	insn->rm = extend_register(insn, insn->modrm, REX_B);
	insn->in_memory = mod != 3;
	if (!insn->in_memory)
		return;

	base = insn->rm;
	insn->address = insn->has_gs_prefix ? cpu->gs_base : 0;
	if (base % 8 == RSP) {
		u8 sib = fetch_bytes(cpu, 1);
		unsigned int index = extend_register(insn, sib >> 3, REX_X);

		base = extend_register(insn, sib, REX_B);
		if (index != RSP)
			insn->address += cpu->reg[index] << (sib >> 6);
	}

	if (!mod && base % 8 == RBP) {
		insn->address += fetch_bytes(cpu, 4);
		insn->rip_relative = insn->rm % 8 == RBP;
		if (insn->rip_relative)
			insn->address += cpu->rip;
	} else {
		insn->address += cpu->reg[base] + (mod ? fetch_bytes(cpu, mod == 1 ? 1 : 4) : 0);
	}
}

static u64 read_operand(struct instruction *insn)
{
	return insn->in_memory ? load_word(insn->cpu, insn->address) : insn->cpu->reg[insn->rm];
}

static void write_operand(struct instruction *insn, u64 value)
{
	if (insn->in_memory)
		store_word(insn->cpu, insn->address, value);
	else
		insn->cpu->reg[insn->rm] = value;
}

static u64 set_flags(struct cpu *cpu, u64 result)
{
	cpu->zero_flag = !result;
	cpu->flags_written = true;
	return result;
}

static void execute_jump(struct cpu *cpu, bool taken, int size)
{
	u64 displacement = fetch_bytes(cpu, size);

	if (taken)
		cpu->rip += displacement;
}

static bool execute_arithmetic(struct instruction *insn, u64 immediate)
{
	u64 value = read_operand(insn);

	switch (insn->reg % 8) {
	case 0:
		value += immediate;
		break;
	case 4:
		value &= immediate;
		break;
	case 5:
		value -= immediate;
		break;
	default:
		return false;
	}
	write_operand(insn, set_flags(insn->cpu, value));
	return true;
}

static bool execute_with_modrm(struct instruction *insn, u8 opcode)
{
	struct cpu *cpu = insn->cpu;
	bool has_rex_w = insn->rex & REX_W;
	u64 value;

	fetch_modrm(insn);

	switch (opcode) {
	case 0x31:	/* XOR, of 32-bit registers */
		write_operand(insn,
			      set_flags(cpu, (u32)(read_operand(insn) ^ cpu->reg[insn->reg])));
		return !has_rex_w && !insn->in_memory;
	case 0x81:
	case 0x83:
		return has_rex_w &&
			execute_arithmetic(insn, fetch_bytes(cpu, opcode == 0x81 ? 4 : 1));
	case 0x89:	/* MOV */
		write_operand(insn, cpu->reg[insn->reg]);
		return has_rex_w;
	case 0x8b:	/* MOV */
		cpu->reg[insn->reg] = read_operand(insn);
		return has_rex_w;
	case 0x8d:	/* LEA */
		cpu->reg[insn->reg] = has_rex_w ? insn->address : (u32)insn->address;
		return insn->in_memory && !insn->has_gs_prefix;
	case 0x8f:	/* POP */
		value = load_word(cpu, cpu->reg[RSP]);
		cpu->reg[RSP] += 8;
		write_operand(insn, value);
		return insn->reg % 8 == 0 && insn->rm % 8 != RSP;
	case 0xc7:	/* MOV; RIP-relative addresses are relative to the end of its imm32 */
		insn->address += insn->rip_relative ? 4 : 0;
		write_operand(insn, fetch_bytes(cpu, 4));
		return has_rex_w && insn->reg % 8 == 0;
	case 0xf6:	/* TEST */
		set_flags(cpu, (u8)(read_operand(insn) & fetch_bytes(cpu, 1)));
		return insn->reg % 8 == 0 && insn->in_memory && !insn->rip_relative;
	case 0xff:	/* PUSH */
		value = read_operand(insn);
		cpu->reg[RSP] -= 8;
		store_word(cpu, cpu->reg[RSP], value);
		return insn->reg % 8 == 6;
	default:
		return false;
	}
}

static bool execute_group7(struct instruction *insn)
{
	struct cpu *cpu = insn->cpu;
	u64 gs_base = cpu->gs_base;

	switch ((u8)fetch_bytes(cpu, 1)) {
	case 0xd4:	/* VMFUNC */
		CHECK_EQ((u32)cpu->reg[RAX], 0);
		cpu->view = cpu->reg[RCX];
		CHECK(cpu->view == EPTI_EPTP_KERNEL || cpu->view == EPTI_EPTP_USER);
		return true;
	case 0xf8:	/* SWAPGS */
		cpu->gs_base = cpu->other_gs_base;
		cpu->other_gs_base = gs_base;
		return true;
	default:
		return false;
	}
}

static bool execute_two_byte_opcode(struct instruction *insn)
{
	struct cpu *cpu = insn->cpu;
	u8 opcode = fetch_bytes(cpu, 1);

	if (opcode == 0x1f) {	/* NOP */
		fetch_modrm(insn);
		return true;
	}
	if (insn->has_other_prefix)
		return false;

	switch (opcode) {
	case 0x00:	/* VERW */
		fetch_modrm(insn);
		if (insn->reg % 8 != 5 || !insn->in_memory)
			return false;
		cpu->verw_selector = read_text_byte(cpu, insn->address) |
				     read_text_byte(cpu, insn->address + 1) << 8;
		cpu->ran_verw = true;
		cpu->buffers_clear = true;
		set_flags(cpu, cpu->verw_selector);
		return true;
	case 0x01:
		return execute_group7(insn);
	case 0x02:	/* LAR */
		fetch_modrm(insn);
		cpu->reg[insn->reg] = read_operand(insn) & SELECTOR_32BIT ? 0xc0f300 : 0xf300;
		set_flags(cpu, 0);
		return true;
	case 0x07:
		cpu->state = insn->rex & REX_W ? CPU_SYSRETQ : CPU_SYSRETL;
		return true;
	case 0x0b:
		cpu->state = CPU_UD2;
		return true;
	case 0x35:
		cpu->state = CPU_SYSEXIT;
		return cpu->interrupts_enabled;
	case 0x84:	/* JZ */
	case 0x85:	/* JNZ */
		execute_jump(cpu, cpu->zero_flag == (opcode == 0x84), 4);
		return true;
	default:
		return false;
	}
}

static void pop_iret_frame(struct cpu *cpu)
{
	int word;

	for (word = 0; word < FRAME_WORDS; word++) {
		check_mapped(cpu, cpu->reg[RSP] + 8 * word);
		cpu->frame[word] = cpu_read_word(cpu, cpu->reg[RSP] + 8 * word);
	}
	cpu->reg[RSP] = cpu->frame[FRAME_RSP];
	cpu->state = CPU_IRETQ;
}

static bool execute_instruction(struct instruction *insn)
{
	struct cpu *cpu = insn->cpu;
	u8 opcode = fetch_opcode(insn);
	bool has_rex_w = insn->rex & REX_W;
	u64 segment_base = insn->has_gs_prefix ? cpu->gs_base : 0;

	if (opcode == 0x0f)
		return execute_two_byte_opcode(insn);
	if (opcode == 0x90)	/* NOP, or XCHG with REX.B */
		return !(insn->rex & REX_B);
	if (insn->has_other_prefix)
		return false;

	switch (opcode) {
	case 0x58 ... 0x5f:	/* POP */
		cpu->reg[RSP] += 8;
		cpu->reg[extend_register(insn, opcode, REX_B)] = load_word(cpu, cpu->reg[RSP] - 8);
		return true;
	case 0x74:	/* JZ */
	case 0x75:	/* JNZ */
		execute_jump(cpu, cpu->zero_flag == (opcode == 0x74), 1);
		return true;
	case 0xa1:	/* MOVABS */
		cpu->reg[RAX] = load_word(cpu, segment_base + fetch_bytes(cpu, 8));
		return has_rex_w;
	case 0xa3:	/* MOVABS */
		store_word(cpu, segment_base + fetch_bytes(cpu, 8), cpu->reg[RAX]);
		return has_rex_w;
	case 0xa9:	/* TEST */
		set_flags(cpu, (u32)(cpu->reg[RAX] & fetch_bytes(cpu, 4)));
		return !has_rex_w;
	case 0xb8 ... 0xbf:	/* MOV */
		cpu->reg[extend_register(insn, opcode, REX_B)] = has_rex_w ? fetch_bytes(cpu, 8) :
			(u32)fetch_bytes(cpu, 4);
		return true;
	case 0xcf:
		pop_iret_frame(cpu);
		return has_rex_w;
	case 0xe9:
	case 0xeb:
		execute_jump(cpu, true, opcode == 0xe9 ? 4 : 1);
		return true;
	case 0xfb:	/* STI */
		cpu->interrupts_enabled = true;
		return true;
	default:
		return execute_with_modrm(insn, opcode);
	}
}

void cpu_step(struct cpu *cpu)
{
	struct instruction insn = { .cpu = cpu };

	CHECK_EQ(cpu->state, CPU_RUNNING);
	cpu->instruction_count++;
	if (!execute_instruction(&insn))
		cpu->state = CPU_UNKNOWN_INSTRUCTION;
}
