// A small HTTP server on a free loopback port, which answers one request at a time.
#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "support/error.h"

namespace tinyfuse::testing {

struct Request {
  std::string method;
  std::string path;
  std::string head;  // The whole request.

  std::string header(const std::string& name) const {
    const size_t found = head.find("\r\n" + name + ": ");
    if (found == std::string::npos) return "";
    const size_t start = found + name.size() + 4;
    return head.substr(start, head.find('\r', start) - start);
  }
};

struct Response {
  int status = 200;  // 0 hangs up without a word.
  std::vector<std::string> headers;
  std::string body;
  size_t hang_up_after = std::string::npos;  // Bytes of the body.
};

class LoopbackServer {
 public:
  using Handler = std::function<Response(const Request&)>;

  explicit LoopbackServer(Handler handler) : handler_(std::move(handler)) {
    setenv("no_proxy", "127.0.0.1", 1);
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    if (bind(socket_, generic, size) != 0 || listen(socket_, 16) != 0 ||
        getsockname(socket_, generic, &size) != 0) {
      internal_error("cannot listen on the loopback interface");
    }
    url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int client = 0; (client = accept(socket_, nullptr, nullptr)) >= 0; close(client))
        serve(client);
    });
  }
  LoopbackServer(const LoopbackServer&) = delete;
  LoopbackServer& operator=(const LoopbackServer&) = delete;
  ~LoopbackServer() {
    shutdown(socket_, SHUT_RDWR);
    thread_.join();
    close(socket_);
  }

  const std::string& url() const { return url_; }

  // The requests since the last call.
  std::vector<Request> take_requests() {
    const std::lock_guard lock(mutex_);
    return std::exchange(requests_, {});
  }

 private:
  void serve(int client) {
    Request request;
    for (char c = 0; !request.head.ends_with("\r\n\r\n"); request.head += c) {
      if (read(client, &c, 1) != 1) return;
    }
    const size_t space = request.head.find(' ');
    request.method = request.head.substr(0, space);
    request.path = request.head.substr(space + 1, request.head.find(' ', space + 1) - space - 1);
    const std::lock_guard lock(mutex_);
    requests_.push_back(request);

    const Response response = handler_(request);
    if (response.status == 0) return;
    std::string text = fmt::format("HTTP/1.1 {} -\r\nConnection: close\r\nContent-Length: {}\r\n",
                                   response.status, response.body.size());
    for (const std::string& header : response.headers) text += header + "\r\n";
    text += "\r\n";
    if (request.method != "HEAD") text += response.body.substr(0, response.hang_up_after);
    send(client, text.data(), text.size(), MSG_NOSIGNAL);
  }

  Handler handler_;
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  std::string url_;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace tinyfuse::testing
