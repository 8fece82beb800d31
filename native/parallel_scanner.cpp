#include "parallel_scanner.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace stepscope {
namespace {

constexpr size_t kPiecesPerThread = 24;  // enough to go on with while the caller writes columns to disk

}  // namespace

ParallelScanner::ParallelScanner(bool rewrite, bool timed_names, bool literal_names, std::vector<int64_t> known_seams,
                                 size_t threads, size_t piece_bytes)
    : Scanner(rewrite, timed_names, literal_names, std::move(known_seams)),
      timed_names_(timed_names),
      literal_names_(literal_names),
      piece_bytes_(std::clamp<size_t>(piece_bytes, 1, kMaxUnitBytes)),
      threads_(std::clamp<size_t>(threads, 1, kMostThreads)),
      workers_(1) {
    workers_.front().is_caller = true;
}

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
        while (jobs_.size() >= kPiecesPerThread * threads_) scan_oldest();
        if (workers_.size() < threads_) add_worker();
        const std::lock_guard lock(mutex_);
        jobs_.push_back({bytes ? bytes + at : nullptr, offset + static_cast<int64_t>(at), std::min(length - at, piece_bytes_)});
        waiting_bytes_ += jobs_.back().length;
        if (started_jobs_ + 1 < jobs_.size()) continue;  // then nobody waits for a job
        for (Worker& worker : workers_) worker.can_work.notify_one();
    }
}

void ParallelScanner::add_worker() {
    Worker& worker = workers_.emplace_back();
    try {
        worker.thread = std::thread([this, &worker] {
            for (std::unique_lock lock(mutex_);; do_next_job(worker, lock)) {
                worker.can_work.wait(lock, [&] { return is_stopped_ || can_start(worker); });
                if (is_stopped_) return;
            }
        });
    } catch (const std::system_error&) {  // a limit on threads or on memory
        workers_.pop_back();
        threads_ = workers_.size();
    }
}

bool ParallelScanner::can_start(const Worker& worker) const {
    return started_jobs_ < jobs_.size() && (!worker.unused.empty() || worker.pieces.size() < kPiecesPerThread);
}

void ParallelScanner::do_next_job(Worker& worker, std::unique_lock<std::mutex>& lock) {
    Job& job = jobs_[started_jobs_++];
    try {
        if (worker.unused.empty()) worker.unused.push_back(&worker.pieces.emplace_back(timed_names_, literal_names_));
        job.worker = &worker;
        job.piece = worker.unused.back();
        worker.unused.pop_back();
        // The oldest piece, in the caller's own hands, is as well scanned as it stands.
        const bool is_ahead = !worker.is_caller || started_jobs_ > 1;
        lock.unlock();
        load(job, *job.piece);
        if (is_ahead) job.piece->parse();
    } catch (...) {
        job.failure = std::current_exception();
    }
    if (!lock) lock.lock();
    job.is_done = true;
    job_done_.notify_one();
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
    std::unique_lock lock(mutex_);
    while (!jobs_.front().is_done) can_start(workers_.front()) ? do_next_job(workers_.front(), lock) : job_done_.wait(lock);
    const Job job = jobs_.front();
    lock.unlock();
    if (job.failure) std::rethrow_exception(job.failure);
    Scanner::feed(*job.piece);
    lock.lock();
    jobs_.pop_front();
    --started_jobs_;
    waiting_bytes_ -= job.length;
    job.worker->unused.push_back(job.piece);
    job.worker->can_work.notify_one();
}

void ParallelScanner::stop() {
    {
        const std::lock_guard lock(mutex_);
        is_stopped_ = true;
        for (Worker& worker : workers_) worker.can_work.notify_one();
    }
    for (Worker& worker : workers_) {
        if (worker.thread.joinable()) worker.thread.join();
    }
    workers_.clear();
    if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

}  // namespace stepscope
