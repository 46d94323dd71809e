cmake_minimum_required(VERSION 3.20)
project(squares CXX)

find_package(yonder REQUIRED)

add_executable(squares main.cc)
target_link_libraries(squares PRIVATE yonder::client)
