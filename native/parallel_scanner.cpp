#include "parallel_scanner.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace stepscope {
namespace {

constexpr size_t kJobsPerWorker = 32;  // enough to go on with while the caller writes columns to disk

}  // namespace

ParallelScanner::ParallelScanner(bool rewrite, bool timed_names, bool literal_names, std::vector<int64_t> known_seams,
                                 size_t threads, size_t piece_bytes)
    : Scanner(rewrite, timed_names, literal_names, std::move(known_seams)),
      timed_names_(timed_names),
      literal_names_(literal_names),
      piece_bytes_(std::clamp<size_t>(piece_bytes, 1, kMaxUnitBytes)),
      threads_(std::clamp<size_t>(threads, 1, kMostThreads)),
      own_piece_(timed_names, literal_names) {}

ParallelScanner::~ParallelScanner() { stop(); }

void ParallelScanner::feed(const char* bytes, size_t length) {
    // A few bytes are not worth handing to another thread.
    if (threads_ > 1 && length >= piece_bytes_ / 64) return queue(bytes, 0, length);
    while (!jobs_.empty()) scan_oldest();
    Scanner::feed(bytes, length);
}

void ParallelScanner::feed_file(int descriptor, int64_t offset, size_t length) {
    // The caller may close its own before the last piece is read.
    if (descriptor_ < 0 && (descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) < 0) {
        throw std::system_error(errno, std::generic_category());
    }
    queue(nullptr, offset, length);
}

void ParallelScanner::finish() {
    while (!jobs_.empty()) scan_oldest();
    stop();
    Scanner::finish();
}

void ParallelScanner::queue(const char* bytes, int64_t offset, size_t length) {
    if (is_stopped_) throw std::invalid_argument("the scan has finished");
    for (size_t at = 0; at < length; at += piece_bytes_) {
        if (workers_.size() + 1 < threads_) add_worker();
        const size_t size = std::min(length - at, piece_bytes_);
        waiting_bytes_ += size;
        {
            const std::lock_guard lock(mutex_);
            unstarted_.push_back(&jobs_.emplace_back(Job{bytes ? bytes + at : nullptr, offset + static_cast<int64_t>(at), size}));
        }
        job_queued_.notify_one();
        while (jobs_.size() > kJobsPerWorker * workers_.size()) scan_oldest();
    }
}

void ParallelScanner::add_worker() {
    Worker& worker = workers_.emplace_back();
    try {
        worker.thread = std::thread([this, &worker] { work(worker); });
    } catch (const std::system_error&) {  // a limit on threads or on memory
        workers_.pop_back();
        threads_ = workers_.size() + 1;
    }
}

// A worker takes the newest job. The scanner reads those that are left by itself, which is cheaper than taking over.
void ParallelScanner::work(Worker& worker) {
    for (std::unique_lock lock(mutex_);;) {
        job_queued_.wait(lock, [&] { return is_stopped_ || !unstarted_.empty(); });
        if (is_stopped_) return;
        Job& job = *unstarted_.back();
        unstarted_.pop_back();
        job.worker = &worker;
        if (!worker.unused.empty()) job.piece.splice(job.piece.end(), worker.unused, worker.unused.begin());
        lock.unlock();
        try {
            if (job.piece.empty()) job.piece.emplace_back(timed_names_, literal_names_);
            load(job, job.piece.front());
            job.piece.front().parse();
        } catch (...) {
            job.failure = std::current_exception();
        }
        lock.lock();
        job.is_done = true;
        job_done_.notify_one();
    }
}

void ParallelScanner::load(const Job& job, Piece& piece) const {
    char* const text = piece.reset(job.length);
    if (job.bytes) return void(std::memcpy(text, job.bytes, job.length));
    for (size_t size = 0; size < job.length;) {
        const ssize_t more = pread(descriptor_, text + size, job.length - size, job.offset + static_cast<int64_t>(size));
        if (more == 0) return void(piece.reset(size));  // the file has been cut meanwhile
        if (more < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
        size += static_cast<size_t>(std::max<ssize_t>(more, 0));
    }
}

void ParallelScanner::scan_oldest() {
    Job& job = jobs_.front();
    std::unique_lock lock(mutex_);
    if (job.worker) {
        job_done_.wait(lock, [&] { return job.is_done; });
    } else {
        unstarted_.pop_front();
    }
    lock.unlock();
    Job taken = std::move(job);
    jobs_.pop_front();
    waiting_bytes_ -= taken.length;
    if (taken.failure) std::rethrow_exception(taken.failure);
    if (taken.worker) {
        Scanner::feed(taken.piece.front());
        lock.lock();
        taken.worker->unused.splice(taken.worker->unused.begin(), taken.piece);
    } else if (taken.bytes) {
        Scanner::feed(taken.bytes, taken.length);
    } else {
        load(taken, own_piece_);
        Scanner::feed(own_piece_);
    }
}

void ParallelScanner::stop() {
    {
        const std::lock_guard lock(mutex_);
        is_stopped_ = true;
    }
    job_queued_.notify_all();
    for (Worker& worker : workers_) worker.thread.join();
    jobs_.clear();
    workers_.clear();
    if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

}  // namespace stepscope
