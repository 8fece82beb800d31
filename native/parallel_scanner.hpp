// A scanner whose text is read and parsed ahead on several threads. Its results are those of a plain scanner.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <list>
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
    struct Worker {
        std::list<Piece> unused;  // a thread keeps to its own, since memory that two cores write in turn is slow
        std::thread thread;
    };

    struct Job {
        const char* bytes;  // or null, to read from the file
        int64_t offset;
        size_t length;
        Worker* worker = nullptr;
        std::list<Piece> piece{};  // one, lent by the worker
        std::exception_ptr failure{};
        bool is_done = false;
    };

    void queue(const char* bytes, int64_t offset, size_t length);
    void add_worker();
    void work(Worker& worker);
    void load(const Job& job, Piece& piece) const;
    void scan_oldest();
    void stop();

    const bool timed_names_, literal_names_;
    const size_t piece_bytes_;
    size_t threads_;
    Piece own_piece_;
    int descriptor_ = -1;
    size_t waiting_bytes_ = 0;
    std::deque<Worker> workers_;
    std::deque<Job> jobs_;

    std::mutex mutex_;  // guards what follows, `unused`, and a job's `worker` and `is_done`
    std::condition_variable job_queued_, job_done_;
    std::deque<Job*> unstarted_;
    bool is_stopped_ = false;
};

}  // namespace stepscope
