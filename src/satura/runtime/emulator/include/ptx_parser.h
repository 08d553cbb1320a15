// Part of the engine: reads the text of inline PTX, and binds its operands to the values that a thread gives.

struct Term {
    int number;  // of the statement's operand, or -1 for an immediate or a name
    unsigned long long immediate;
};
struct Instruction {
    std::string opcode;
    std::vector<std::vector<Term>> operands;  // A vector in braces, or an address in brackets, has several terms.
    void (*meaning)(const struct Call &);
};

// Declarations and labels are dropped. A predicate stays a part of the opcode.
static void parse(const char *text, std::vector<Instruction> &found) {
    bool is_open = false;
    int depth = 0;
    for (const char *at = text; *at; at++) {
        const size_t length = strcspn(at, " ,;[]{}");
        if (*at == ';') is_open = false, depth = 0;
        if (is_open) depth += strchr("[{", *at) ? 1 : strchr("]}", *at) ? -1 : 0;
        if (is_open && *at == ',' && !depth) found.back().operands.emplace_back();
        if (!length) continue;
        if (!is_open && !strncmp(at, ".reg", length)) {
            at = strchr(at, ';');
            continue;
        }
        if (!is_open && at[length - 1] != ':') {
            found.push_back({std::string(at, length), {{}}, nullptr}), is_open = true;
        } else if (is_open && found.back().opcode[0] == '@' && found.back().opcode.find(' ') == std::string::npos) {
            found.back().opcode.append(" ").append(at, length);
        } else if (is_open) {
            found.back().operands.back().push_back({*at == '%' ? atoi(at + 1) : -1, strtoull(at, nullptr, 0)});
        }
        at += length - 1;
    }
}

// One execution of an instruction.
struct Call {
    const Instruction &instruction;
    const InlinePtx &statement;
    int line;

    bool has(const char *modifier) const { return instruction.opcode.find(modifier) != std::string::npos; }
    size_t count(size_t operand) const { return operand < instruction.operands.size() ? instruction.operands[operand].size() : 0; }

    void require(bool holds) const {
        if (!holds) fail("at line %d: the operands do not suit `%s`", line, instruction.opcode.c_str());
    }
    const Register *given(size_t operand, size_t part) const {
        require(part < count(operand));
        const int number = instruction.operands[operand][part].number, outputs = statement.output_count;
        require(number < outputs + statement.input_count);
        return number < 0 ? nullptr : number < outputs ? statement.outputs + number : statement.inputs + number - outputs;
    }
    template <typename T> T &output(size_t operand, size_t part = 0) const {
        const Register *const found = given(operand, part);
        require(found && found->place && found->bytes == sizeof(T));
        return *(T *)found->place;
    }
    template <typename T> T get(size_t operand, size_t part = 0) const {
        const Register *const found = given(operand, part);
        require(!found || found->constraint == 'n' || found->bytes == sizeof(T));
        T value;
        memcpy(&value, !found ? &instruction.operands[operand][part].immediate : found->place ?: &found->bits, sizeof value);
        return value;
    }
    char *in_shared(size_t operand) const { return shared.start + get<int>(operand); }
};
