// Drives a harness without libFuzzer: seeded COUNT WORDS LAST_INPUT SEED...
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

// Only the \xNN escape is used in words.dict.
static std::vector<std::string> read_words(const char* path) {
    std::vector<std::string> words;
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
        if (line[0] != '"') continue;
        std::string& word = words.emplace_back();
        for (size_t at = 1; at + 1 < line.size(); at += line[at] == '\\' ? 4 : 1) {
            word += line[at] == '\\' ? static_cast<char>(std::stoi(line.substr(at + 2, 2), nullptr, 16)) : line[at];
        }
    }
    return words;
}

int main(int count, char** arguments) {
    const std::vector<std::string> words = read_words(arguments[2]);
    std::vector<std::string> seeds;
    for (int i = 4; i < count; ++i) {
        std::ifstream file(arguments[i], std::ios::binary);
        seeds.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
    std::mt19937 chance(1);
    const size_t rounds = std::stoul(arguments[1]);
    for (size_t round = 0; round < rounds; ++round) {
        const std::string& seed = seeds[round % seeds.size()];
        std::string input = seed;
        for (size_t edits = round < seeds.size() ? 0 : 1 + chance() % 5; edits > 0; --edits) {
            const std::string patches[] = {"", std::string(1, static_cast<char>(chance())),
                                           words[chance() % words.size()], seed.substr(chance() % seed.size(), 40)};
            const size_t lengths[] = {0, 0, 0, 1, 1, 1, 40, input.size()};
            const size_t at = chance() % (input.size() + 1), length = lengths[chance() % 8];
            input.replace(at, length, patches[chance() % 4]);
        }
        std::ofstream(arguments[3], std::ios::binary) << input;  // so that a crash leaves its cause behind
        const std::vector<uint8_t> exact(input.begin(), input.end());
        LLVMFuzzerTestOneInput(exact.data(), exact.size());
    }
    std::printf("%zu inputs\n", rounds);
}
