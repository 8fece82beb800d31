// A scanner whose text is read and parsed ahead on several threads. Its results are those of a plain scanner.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "scanner.hpp"

namespace stepscope {

class ParallelScanner : public Scanner {
public:
    static constexpr size_t kUsualPieceBytes = size_t{256} << 10;  // stays in a core's own cache

    // The caller's thread is one of `threads`.
    ParallelScanner(bool rewrite, bool timed_names, bool literal_names, std::vector<int64_t> known_seams,
                    size_t threads, size_t piece_bytes = kUsualPieceBytes);
    ~ParallelScanner();

    // The last `waiting_bytes()` of all that was fed must stay where they are.
    void feed(const char* bytes, size_t length);
    // Each thread reads its own pieces, which spares a copy. It must be the same file in every call.
    void feed_file(int descriptor, int64_t offset, size_t length);
    void finish();
    size_t waiting_bytes() const { return waiting_bytes_; }

private:
    // A thread's pieces are its own, since memory that two cores write in turn is slow.
    struct Worker {
        std::deque<Piece> pieces;
        std::vector<Piece*> unused;
        std::condition_variable can_work;
        std::thread thread;
        bool is_caller = false;
    };

    struct Job {
        const char* bytes;  // or null, to read from the file
        int64_t offset;
        size_t length;
        Worker* worker = nullptr;
        Piece* piece = nullptr;
        std::exception_ptr failure{};
        bool is_done = false;
    };

    void queue(const char* bytes, int64_t offset, size_t length);
    void add_worker();
    bool can_start(const Worker& worker) const;
    void do_next_job(Worker& worker, std::unique_lock<std::mutex>& lock);
    void load(const Job& job, Piece& piece) const;
    void scan_oldest();
    void stop();

    const bool timed_names_, literal_names_;
    const size_t piece_bytes_;
    size_t threads_;
    int descriptor_ = -1;
    size_t waiting_bytes_ = 0;
    std::deque<Worker> workers_;  // the first is the caller

    std::mutex mutex_;  // guards what follows, and each worker's pieces
    std::condition_variable job_done_;
    std::deque<Job> jobs_;
    size_t started_jobs_ = 0;
    bool is_stopped_ = false;
};

}  // namespace stepscope
